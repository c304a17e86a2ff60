"""The suites. Each is a list of jobs, and each job measures one table in a process of its own."""

from ..process import Job
from . import (
    c_export,
    estimators,
    gpu,
    inference,
    int8,
    interrupt,
    jitter,
    layers,
    matmul,
    models,
    rest,
    startup,
    strain,
    threads,
    training,
)

SUITES = {
    "inference": [Job("inference", inference.networks)],
    "random": [Job("random", inference.random_shapes)],
    "training": [Job("training", training.one_thread), Job("training-2", training.two_threads, threads=2)],
    "models": [
        Job("models", models.policies, needs_models=True),
        Job("vision-audio", models.vision_and_audio, needs_models=True),
        Job("imported", models.against_hand_built),
    ],
    "layers": [Job("layers", layers.random_networks)],
    "cnn": [Job("cnn", training.cnn_one_thread), Job("cnn-2", training.cnn_two_threads, threads=2)],
    "int8": [Job("mlperf", int8.against_litert, needs_models=True), Job("int8", int8.perceptrons)],
    "c_export": [Job("c_export", c_export.against_emlearn)],
    "estimators": [Job("estimators", estimators.fitting)],
    "matmul": [Job("matmul", matmul.transposes), Job("methods", matmul.methods)],
    "threads": [Job("threads", threads.scaling, threads=2)],
    "avx2": [Job("avx2-inference", inference.avx2, avx2=True), Job("avx2-training", training.avx2, avx2=True)],
    "strain": [Job("strain", strain.slowdowns, threads=2)],
    "jitter": [Job("jitter", jitter.percentiles)],
    "interrupt": [Job("interrupt", interrupt.waits)],
    "startup": [Job("startup", startup.first_prediction)],
    "rest": [Job("rest", rest.operations)],
    "gpu": [
        Job("gpu", gpu.inference, gpu=True),
        Job("gpu-training", gpu.training, gpu=True),
        Job("gpu-random", gpu.random_shapes, gpu=True),
    ],
}
LIMIT_PROBE = Job("limit", matmul.large_product)
