# Tune the settings of NADS itself for held-out WAIC, which needs no outliers. A run that diverges
# reports that state, and the switching model learns to stay away.
#     nnictl create --config experiments/probo-nads.yml
experimentName: probo-nads
trialCommand: python nads.py digits
trialCodeDirectory: probo
trialConcurrency: 1
maxTrialNumber: 20

# Any of the settings that `Detector` takes. A choice of one value fixes a setting.
searchSpace:
  learning_rate: {_type: loguniform, _value: [0.0001, 1.0]}
  arc_learning_rate: {_type: loguniform, _value: [0.001, 0.3]}
  depth: {_type: randint, _value: [1, 5]}
  width: {_type: choice, _value: [8, 16, 32]}

tuner:
  className: nni_nads.probo.ProBOTuner
  codeDirectory: . # NNI insists on one
  classArgs:
    optimize_mode: maximize
    model: switching
    initial: 6
    seed: 0

trainingService:
  platform: local
