"""Writes an untrained network as a header that can learn; train.c then teaches it XOR, with no Python.

python examples/c_xor/export.py xor.h
cc -O2 -I. examples/c_xor/train.c -lm -o xor && ./xor
"""

import argparse

import kestrel as ks

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("header", help="the file to write")
net = ks.Network([2, 4, 1], activation="tanh", output="sigmoid", seed=0)
ks.export_c(net, parser.parse_args().header, name="xor", trainable=True, loss="mse")
