# The paper's Table 1 with CIFAR-10 as normal, at a size for two cores. See docs/results.md.
experimentName: Table 1 on a CPU, CIFAR-10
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
    data: cifar10:train
    inliers: cifar10:test
    outliers: [svhn:test, dtd:test]
    out: ../../runs/table1/cifar10-cpu
trainingService:
  platform: local
