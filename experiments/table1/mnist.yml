# The paper's Table 1 with MNIST as normal, at the paper's sizes. It wants GPUs.
experimentName: Table 1, MNIST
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
    data: mnist:train
    inliers: mnist:test
    outliers:
      - notmnist/t10k-images-idx3-ubyte.gz # not in torchvision: put it beside this file
      - fashion-mnist:test
      - kmnist:test
    auxiliary: cifar100:train # for Outlier Exposure to train on, and ODIN to be tuned on
    out: ../../runs/table1/mnist
trainingService:
  platform: local
  maxTrialNumberPerGpu: 4 # they spread over the GPUs; NNI freezes if one finds no room
  useActiveGpu: true
