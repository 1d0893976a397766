# Members on several machines. Each has nni-nads installed, and they and this machine all
# mount /shared at that same path: the stages meet in the run folder.
experimentName: NADS on several machines
searchSpace: {}
trialCommand: python -m nni_nads.experiment.trial
trialCodeDirectory: .
trialConcurrency: 2 # one a machine, which uses its GPU if it has one
nniManagerIp: 192.0.2.10 # this machine, as the others reach it; opens the port, with no login
tuner:
  className: nni_nads.NadsTuner
  codeDirectory: . # NNI insists on one
  classArgs:
    data: /shared/images/normal
    preset: standard
    out: /shared/runs/nads
trainingService:
  platform: remote
  machineList:
    - { host: 192.0.2.11, user: nads, sshKeyFile: ~/.ssh/id_rsa, pythonPath: /opt/nads/bin }
    - { host: 192.0.2.12, user: nads, sshKeyFile: ~/.ssh/id_rsa, pythonPath: /opt/nads/bin }
