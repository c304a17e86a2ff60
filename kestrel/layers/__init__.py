"""Inputs and layers, and the graph that they make."""

from kestrel.layers.base import Input
from kestrel.layers.convolution import (
    AveragePool1D,
    AveragePool2D,
    Conv1D,
    Conv2D,
    GlobalAveragePool,
    GlobalMaxPool,
    MaxPool1D,
    MaxPool2D,
    Pad,
)
from kestrel.layers.dense import BatchNorm, Dense, Dropout, Flatten, LayerNorm, PReLU
from kestrel.layers.graphs import Activation, Ends, connect, stack
from kestrel.layers.recurrent import GRU, LSTM

__all__ = [
    "GRU",
    "LSTM",
    "Activation",
    "AveragePool1D",
    "AveragePool2D",
    "BatchNorm",
    "Conv1D",
    "Conv2D",
    "Dense",
    "Dropout",
    "Ends",
    "Flatten",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "Input",
    "LayerNorm",
    "MaxPool1D",
    "MaxPool2D",
    "PReLU",
    "Pad",
    "connect",
    "stack",
]
