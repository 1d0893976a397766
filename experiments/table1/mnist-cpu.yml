# The paper's Table 1 with MNIST as normal, at a size for two cores. See docs/results.md.
experimentName: Table 1 on a CPU, MNIST
searchSpace: {}
trialCommand: python -m nni_nads.experiment.compare_trial
trialCodeDirectory: .
trialConcurrency: 2
tuner:
  className: nni_nads.CompareTuner
  codeDirectory: . # NNI insists on one
  classArgs:
    methods: [nads, backbone, both, max-softmax, odin, outlier-exposure]
    variants:
      nads: {search_steps: 600, member_steps: 1200, warm_start: false}
      backbone: {features: dinov2-small, views: vector, precision: int8, max_items: 1500}
      both: {features: dinov2-small+pixels, views: vector, precision: int8, max_items: 5000}
    seeds: 1
    objective: likelihood
    data: mnist:train
    inliers: mnist:test
    outliers:
      - notmnist/t10k-images-idx3-ubyte.gz # not in torchvision: put it beside this file
      - fashion-mnist:test
      - kmnist:test
    auxiliary: cifar10:train # for Outlier Exposure to train on, and ODIN to be tuned on
    out: ../../runs/table1/mnist-cpu
trainingService:
  platform: local
