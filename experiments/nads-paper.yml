# The paper's sizes and recipe on CIFAR-10. It wants GPUs: on two cores it would take weeks.
experimentName: NADS, the paper's recipe
searchSpace: {}
trialCommand: python -m nni_nads.experiment.trial
trialCodeDirectory: .
trialConcurrency: 5
trialGpuNumber: 1 # for DDP within a trial, raise this and `devices` together
tuner:
  className: nni_nads.NadsTuner
  codeDirectory: . # NNI insists on one
  classArgs:
    data: cifar10:train
    inliers: cifar10:test
    outliers: [svhn:test]
    preset: paper
    devices: 1
    out: ../runs/nads-paper
trainingService:
  platform: local
  useActiveGpu: false
