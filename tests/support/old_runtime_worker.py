"""Runs on an old Python, with one release's wheel on its path: pickled jobs in, pickled outcomes out."""

import importlib
import pickle
import sys

import numpy as np


def outcome(module, content, arrays, resolver):
    """The stacked outputs, or "refused" if the file does not open, or the message of any later error."""
    try:
        interpreter = module.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    except ValueError:
        return "refused"
    results = []
    try:
        interpreter.allocate_tensors()
        for position in range(len(arrays[0])):
            interpreter.reset_all_variables()
            for index, port in enumerate(interpreter.get_input_details()):
                interpreter.set_tensor(port["index"], np.array(arrays[index][position], port["dtype"]))
            interpreter.invoke()
            results.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    except (RuntimeError, ValueError) as error:
        return str(error)
    return [[sample[index].tolist() for sample in results] for index in range(len(results[0]))]


if __name__ == "__main__":
    module = importlib.import_module(f"{sys.argv[1]}.interpreter")
    resolver = module.OpResolverType[sys.argv[2]]
    jobs = pickle.load(sys.stdin.buffer)
    pickle.dump([outcome(module, *job, resolver) for job in jobs], sys.stdout.buffer)
