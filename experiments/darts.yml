# The experiment of nads.yml with NNI's own DARTS: the same space, data and number of passes.
experimentName: DARTS
searchSpace: {} # architectures are searched inside the first trial
trialCommand: python -m nni_nads.experiment.trial
trialCodeDirectory: . # relative paths below start here
trialConcurrency: 2 # members that train side by side
tuner:
  className: nni_nads.NadsTuner
  codeDirectory: . # NNI insists on one
  classArgs: # see docs/settings.md
    data: digits:train@0-4
    inliers: digits:test@0-4
    outliers: [digits:test@5-9]
    objective: likelihood
    space: glow # the paper's; leave it out for the adaptive one
    warm_start: false
    strategy: darts
    out: ../runs/darts
    # These suit 550 tiny images. For your own data, leave them out.
    bits: 4 # the digits have only 17 grey levels
    members: 4
    search_steps: 170
    member_steps: 300
    batch_size: 48
    learning_rate: 0.02
    arc_learning_rate: 0.003 # its best on Fashion-MNIST, of rates from 0.0003 to 0.3
trainingService:
  platform: local
