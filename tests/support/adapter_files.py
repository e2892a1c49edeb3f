"""Writes a LoRA adapter of random weights, as PEFT would."""

import json
import random
import struct

from appliance.registry.adapters import files

# SmolLM2-135M's own shape.
MODULE, WIDTH = "model.layers.0.self_attn.q_proj", 576


def write_tensors(path, shapes, seed=0):
    header, data, pick = {}, b"", random.Random(seed)
    for name, (rows, columns) in shapes.items():
        values = struct.pack(
            f"<{rows * columns}f", *(pick.gauss(0, 1) for _ in range(rows * columns))
        )
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": "F32", "shape": [rows, columns], "data_offsets": offsets}
        data += values
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def write_adapter(folder, base, rank=8, module=MODULE, width=WIDTH, **config):
    folder.mkdir()
    name = f"base_model.model.{module}"
    shapes = {f"{name}.lora_A.weight": (rank, width), f"{name}.lora_B.weight": (width, rank)}
    write_tensors(folder / files.WEIGHTS, shapes)
    usual = {"peft_type": "LORA", "r": rank, "lora_alpha": 16, "target_modules": ["q_proj"]}
    config = {**usual, "base_model_name_or_path": base, **config}
    (folder / files.CONFIG).write_text(json.dumps(config))
    return folder
