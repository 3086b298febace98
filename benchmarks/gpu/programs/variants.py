"""The edits that follow the findings on the programs in `frameworks`, for `benchmarks.gpu.following`."""

from benchmarks.gpu.variant_runs import Plan, Variant

GRAPHED = "from benchmarks.gpu.programs.graphed import graphed\n"
TF32 = Variant({"clock.gate()": 'torch.set_float32_matmul_precision("high")'})


def before_the_loop(code):
    return {"clock.gate()\n": code.lstrip("\n")}


def optimizer(rate, setting):
    return {f"lr={rate})": f"lr={rate}, {setting}=True)"}


def larger_batches(size):
    return {f"batch_size {n}": Variant({size: f"{n} * {size}"}, says=f"{n} times as large", work=n) for n in (4, 8)}


EMBEDDINGS = {
    "host_wait": Variant(
        before_the_loop("""
from sentence_transformers.util import batch_to_device
model.eval()
with torch.inference_mode():
    loader = torch.utils.data.DataLoader(corpus, 64, collate_fn=model.preprocess, num_workers=4, pin_memory=True)
    for features in loader:
        model(batch_to_device(features, clock.DEVICE))["sentence_embedding"].cpu()
""")
    ),
    "launch_bound": Variant(
        before_the_loop(GRAPHED + "model[0].auto_model.forward = graphed(model[0].auto_model.forward)\n")
    ),
    "fp32_matmul": TF32,
}

EQUIVARIANT = {
    "launch_bound": Variant(
        optimizer("1e-3", "capturable")
        | {
            """        loss = error(network)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
""": "        loss = update()\n"
        }
        | before_the_loop(f"""{GRAPHED}
@graphed
def update():
    optimizer.zero_grad()
    loss = error(network)
    loss.backward()
    optimizer.step()
    return loss.detach()
""")
    ),
    **larger_batches("4096"),
    "unfused_optimizer": Variant(optimizer("1e-3", "fused")),
    "evaluation": Variant({"for _ in range(3))": "for _ in range(3 * (_epoch == 0)))"}, is_about_run=True),
}

GAUSSIAN_PROCESS = {
    "launch_bound": Variant(
        optimizer("0.01", "capturable")
        | {
            """        optimizer.zero_grad()
        loss = -objective(model(inputs), targets)
        loss.backward()
        optimizer.step()
""": "        loss = update(inputs, targets)\n"
        }
        | before_the_loop(f"""{GRAPHED}
def update(inputs, targets):
    optimizer.zero_grad()
    loss = -objective(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss.detach()
update = graphed(update, moves_reads_out=True)
""")
    ),
    "batch_size": Variant({"1024": "8192"}, says="8 times as large", work=8),
    "unfused_optimizer": Variant(optimizer("0.01", "fused")),
}

NEURAL_ODE = {
    "launch_bound": Variant(
        optimizer("1e-3", "capturable")
        | {
            "clock.gate()\nfor _ in range(clock.STEPS):\n": f"{GRAPHED}def update():\n",
            "    clock.tick()\n": """    return loss.detach()
update = graphed(update, moves_reads_out=True)
for _ in range(clock.STEPS):
    loss = update()
    clock.tick()
""",
        }
    ),
    **larger_batches("512"),
}

SPEECH = {
    "launch_bound": Variant(
        optimizer("1e-4", "capturable")
        | before_the_loop(f"""{GRAPHED}
def update(*batches):
    optimizer.zero_grad()
    for batch in batches:
        spectrogram = features(batch).log1p().transpose(1, 2)
        encoded, _ = model(spectrogram, torch.full((8,), spectrogram.shape[1], device=clock.DEVICE))
        torch.nn.functional.cross_entropy(head(encoded).flatten(0, 1), letters.flatten()).backward()
    optimizer.step()
update = graphed(update, moves_reads_out=True)
for _ in range(clock.STEPS):
    update(audio, audio)
    clock.tick()
""")
    ),
    "batch_size": Variant(
        {"randn(8,": "randn(16,", "(8, 241)": "(16, 241)", "(8,)": "(16,)", "if number % 2:": "if True:"},
        says="as one batch",
    ),
    "unfused_optimizer": Variant(optimizer("1e-4", "fused")),
    "fp32_matmul": TF32,
}

LONGER = {"clock.STEPS": "400"}
PLANS = {
    # Four workers have eight batches ready when a turn begins.
    "embeddings": Plan(EMBEDDINGS, turns=6, skip=9, steps=12, edits=LONGER, gigabytes=5),
    "equivariant": Plan(EQUIVARIANT, steps=7, long_turn=50, gigabytes=6),
    "gaussian_process": Plan(GAUSSIAN_PROCESS, gigabytes=4),
    "neural_ode": Plan(NEURAL_ODE, gigabytes=4),
    "speech": Plan(SPEECH, turns=7, steps=4, gigabytes=6),
}
