"""A runner for `qtool --runner`, which computes on LiteRT. Put your own device in the interpreter's place."""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter

model, count, *files = sys.argv[1:]
sources, results = files[: files.index("--")], files[files.index("--") + 1 :]

device = Interpreter(model)
device.allocate_tensors()
inputs = zip(device.get_input_details(), sources, strict=True)
samples = {port["index"]: np.fromfile(path, port["dtype"]).reshape(int(count), *port["shape"]) for port, path in inputs}
outputs = {port["index"]: b"" for port in device.get_output_details()}

for row in range(int(count)):
    for index, values in samples.items():
        device.set_tensor(index, values[row, ...])
    device.invoke()
    for index in outputs:
        outputs[index] += device.get_tensor(index).tobytes()

for data, path in zip(outputs.values(), results, strict=True):
    with open(path, "wb") as file:
        file.write(data)
