"""A script with the hosts' habits, which reports what it found as JSON."""

import json
import logging
import sys

import matplotlib.pyplot as plt
import numpy as np
import torch
from models import MODELS
from pointnet2_ops import pointnet2_utils


class Picks(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return pointnet2_utils.furthest_point_sample(torch.tensor([[[1.0, 0, 0], [0, 0, 0], [1, 0.5, 0]]]), 2)


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    logging.root.handlers[0].setLevel(logging.ERROR)
    logging.getLogger("experiment").addHandler(logging.FileHandler("experiment.log"))
    model = MODELS["AdaPoinTrSUMI"]({"sumi": {"freeze_host": True, "variant": "local", "width": 16}})
    model.load_state_dict(MODELS["AdaPoinTr"]({}).state_dict())

    figure = plt.figure(figsize=(1, 1), dpi=2, facecolor="red")
    figure.canvas.draw()
    (picks,) = torch.utils.data.DataLoader(Picks(), num_workers=1, multiprocessing_context="spawn")
    found = {
        "arguments": sys.argv[1:],
        "model": [type(model).__name__, model.freeze_host, model.fine.config["width"]],
        "pixels": np.fromstring(figure.canvas.tostring_rgb(), dtype=np.uint8, sep="").tolist(),
        "text": np.fromstring("1 2", sep=" ").tolist(),
        "picks": picks.flatten().tolist(),
    }
    print(json.dumps(found))
    raise ValueError("the script's own error")
