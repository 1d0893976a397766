# Scores a large set in shards, with the detector that nads.yml leaves. For several machines, take
# trainingService and nniManagerIp from nads-remote.yml.
experimentName: Scoring in shards
searchSpace: {}
trialCommand: python -m nni_nads.experiment.score_trial
trialCodeDirectory: .
trialConcurrency: 2
tuner:
  className: nni_nads.ScoreTuner
  codeDirectory: . # NNI insists on one
  classArgs:
    run: ../runs/nads
    data: digits
    out: ../runs/scores.csv
    shards: 2
trainingService:
  platform: local
