# The paper's sizes and recipe on CIFAR-10. It wants GPUs: on two cores it would take weeks.
experimentName: NADS, the paper's recipe
searchSpace: {}
trialCommand: python -m nni_nads.experiment.trial
trialCodeDirectory: .
trialConcurrency: 5
trialGpuNumber: 1 # for DDP, leave this and maxTrialNumberPerGpu out, and set `devices`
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
  maxTrialNumberPerGpu: 5 # they spread over the GPUs; NNI freezes if one finds no room
  useActiveGpu: true
