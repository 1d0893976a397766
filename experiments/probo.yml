# Tune a small network on scikit-learn's breast cancer data. Runs that diverge crash, and the
# switching model learns where they do.
#     nnictl create --config experiments/probo.yml
experimentName: probo
trialCommand: python mlp.py
trialCodeDirectory: probo
trialConcurrency: 2
maxTrialNumber: 30

searchSpace:
  layers: {_type: randint, _value: [1, 5]}
  width: {_type: qloguniform, _value: [4, 256, 1]}
  batch: {_type: choice, _value: [16, 32, 64, 128]}
  optimizer:
    _type: choice
    _value:
      - _name: sgd
        rate: {_type: loguniform, _value: [0.001, 10.0]}
        momentum: {_type: uniform, _value: [0.0, 0.99]}
      - _name: adam
        rate: {_type: loguniform, _value: [0.0001, 1.0]}

tuner:
  className: nni_nads.probo.ProBOTuner
  codeDirectory: . # NNI insists on one
  classArgs:
    optimize_mode: minimize
    model: switching
    seed: 0

trainingService:
  platform: local
