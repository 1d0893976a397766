# NADS against DARTS and uniform draws, on scikit-learn's digits. See docs/experiments.md.
experimentName: NADS against its peers
searchSpace: {} # the trials are the methods by the seeds
trialCommand: python -m nni_nads.experiment.compare_trial
trialCodeDirectory: . # relative paths below start here
trialConcurrency: 2
tuner:
  className: nni_nads.CompareTuner
  codeDirectory: . # NNI insists on one
  classArgs:
    methods: [nads, darts, darts-single, uniform, glow]
    seeds: 3
    data: digits:train@0-4
    inliers: digits:test@0-4
    outliers: [digits:test@5-9]
    bits: 4 # the digits have only 17 grey levels
    out: ../runs/compare
trainingService:
  platform: local
