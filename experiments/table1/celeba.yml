# The paper's search on CelebA, which it reports by cells and samples alone. It wants a GPU.
# Afterwards: nads figures runs/table1/celeba
experimentName: The search on CelebA
searchSpace: {}
trialCommand: python -m nni_nads.experiment.trial
trialCodeDirectory: .
trialConcurrency: 1
trialGpuNumber: 1
tuner:
  className: nni_nads.NadsTuner
  codeDirectory: . # NNI insists on one
  classArgs:
    preset: paper
    data: celeba:train
    # The paper retrains nothing here, so one member takes the shared weights as they are.
    members: 1
    member_steps: 1
    warm_start: true
    out: ../../runs/table1/celeba
trainingService:
  platform: local
  maxTrialNumberPerGpu: 2 # they spread over the GPUs; NNI freezes if one finds no room
  useActiveGpu: true
