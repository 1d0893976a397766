"""A trial: train a perceptron on the breast cancer data and report its held-out log loss."""

import math
import sys

import nni
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

parameters = nni.get_next_parameter()
optimizer = parameters["optimizer"]
network = MLPClassifier(
    hidden_layer_sizes=[parameters["width"]] * parameters["layers"],
    batch_size=parameters["batch"],
    solver=optimizer["_name"],
    learning_rate_init=optimizer["rate"],
    momentum=optimizer.get("momentum", 0.0),
    max_iter=20,
    random_state=0,
)

x, y = load_breast_cancer(return_X_y=True)
x, held_x, y, held_y = train_test_split(x, y, stratify=y, random_state=0)
classifier = make_pipeline(StandardScaler(), network).fit(x, y)

loss = log_loss(held_y, classifier.predict_proba(held_x))
if loss > math.log(2):
    sys.exit(f"Training diverged: a log loss of {loss:.2f} is worse than a coin's.")
nni.report_final_result({"default": loss, "accuracy": classifier.score(held_x, held_y)})
