"""The import path by which a pickled `Prediction` may name its class."""

from minitensor.planner.prediction import Prediction as Prediction
from minitensor.planner.prediction import predict as predict
