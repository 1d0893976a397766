# The paper's Table 1 with CIFAR-10 as normal, at the paper's sizes. It wants GPUs.
experimentName: Table 1, CIFAR-10
searchSpace: {}
trialCommand: python -m nni_nads.experiment.compare_trial
trialCodeDirectory: .
trialConcurrency: 4
trialGpuNumber: 1
tuner:
  className: nni_nads.CompareTuner
  codeDirectory: . # NNI insists on one
  classArgs:
    methods: [nads, max-softmax, odin, outlier-exposure]
    seeds: 3
    preset: paper
    data: cifar10:train
    inliers: cifar10:test
    outliers: [svhn:test, dtd:test, places365:val, lsun:test]
    auxiliary: cifar100:train # for Outlier Exposure to train on, and ODIN to be tuned on
    out: ../../runs/table1/cifar10
trainingService:
  platform: local
  maxTrialNumberPerGpu: 4 # they spread over the GPUs; NNI freezes if one finds no room
  useActiveGpu: true
