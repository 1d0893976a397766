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
    methods: [nads, darts, uniform] # the verdicts are about the first
    seeds: 3 # one gives no verdict
    data: digits:train@0-4
    inliers: digits:test@0-4
    outliers: [digits:test@5-9]
    out: ../runs/compare
    # These suit 550 tiny images. For your own data, leave them out.
    bits: 4 # the digits have only 17 grey levels
    members: 4
    search_steps: 170
    member_steps: 300
    batch_size: 48
    learning_rate: 0.02
    variants: # each search's own rate; DARTS does worse at that of NADS
      nads: {arc_learning_rate: 0.1}
      darts: {arc_learning_rate: 0.003}
trainingService:
  platform: local
