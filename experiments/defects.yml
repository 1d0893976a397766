# The search for defects, on made photos of cloth. It downloads DINOv2-small (90 MB) once.
experimentName: NADS for defects
searchSpace: {} # architectures are searched inside the first trial
trialCommand: python -m nni_nads.experiment.trial
trialCodeDirectory: . # relative paths below start here
trialConcurrency: 2 # members that train side by side
tuner:
  className: nni_nads.NadsTuner
  codeDirectory: . # NNI insists on one
  classArgs: # see docs/settings.md
    data: cloth:train
    inliers: cloth:good
    outliers: [cloth:defects]
    smallest_defect: 6 # pixels
    out: ../runs/defects
trainingService:
  platform: local
