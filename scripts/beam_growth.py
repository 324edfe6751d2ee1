"""How a step's definition and build grow with the number of beams, beside the network itself."""

import time

from trt_graphs import build, load_recipe

print("| Beams | Nodes | Layers | Kernels | Activations | Defining | Building |\n" + "|---" * 7 + "|")
load_recipe("beams_to_tree").build()  # start the builder
for beams in 8, 16, 32, 64:
    sizes = {"vocab_size": 32_000, "hidden_size": 64, "num_beams": beams}
    recipe = load_recipe("redrafter_step", random_weights=0, dtype="float16", **sizes)
    start = time.process_time()
    graph = recipe.define()
    defined = time.process_time()
    cost = build(graph, recipe.ranges()).manifest.cost
    counts = f"{beams} | {1 + 4 * beams} | {graph.network.num_layers} | {cost.kernels}"
    times = f"{defined - start:.2f} s | {time.process_time() - defined:.1f} s"
    print(f"| {counts} | {(cost.activation_bytes or 0) / 1e6:.0f} MB | {times} |", flush=True)
