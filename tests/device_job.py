"""`python -m tests.device_job DATASET DIRECTORY` runs `saljax evaluate` on a small jitted model."""

import os
import sys
from unittest import mock

import jax
import numpy as np

import saljax
from launch.dispatch import dispatch_command
from saljax_common.inference.devices import DeviceStage
from saljax_common.inference.model import Model


def load_linear_model(name, **options):
    def predict_linear(params, batch):
        return {"saliency": jax.nn.sigmoid((batch["rgb"] * params).sum(-1) - 4)[:, ::2, ::2]}

    stage = DeviceStage(predict_linear, np.float32([1 / 32, 0, -1 / 64]), ["rgb"])
    return Model(name, (stage,), "toy")


def run_evaluation(dataset, output_directory):
    flags = [f"--dataset={dataset}", f"--output_dir={output_directory}", "--batch_size=5"]
    with mock.patch.object(saljax, "load", load_linear_model, create=True):
        return dispatch_command(["evaluate", *flags])


if __name__ == "__main__":
    exit_status = run_evaluation(*sys.argv[1:])
    print(f"{jax.local_device_count()} devices in process {os.getenv('SALJAX_PROCESS_ID', 0)}")
    sys.exit(exit_status)
