"""Normalising flows whose coupling networks are searched. Plain torch, free of NNI."""

from .base import Flow, Latent
from .features import FeatureMapFlow, VectorFlow
from .glow import Glow, PlainGlow

__all__ = ["FeatureMapFlow", "Flow", "Glow", "Latent", "PlainGlow", "VectorFlow"]
