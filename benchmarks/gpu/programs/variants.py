"""The edits that follow the findings on the programs in `frameworks`, for `benchmarks.gpu.following`."""

from benchmarks.gpu.variant_runs import Plan, Variant

GRAPHED = "from benchmarks.gpu.programs.graphed import graphed\n"
TF32 = Variant({"clock.gate()": 'torch.set_float32_matmul_precision("high")'})


def before_the_loop(code):
    return {"clock.gate()\n": code.lstrip("\n") + "\n"}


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

DETECTION = {
    # The whole detector would compile for minutes. These are the 12 of its 16 residual blocks that repeat.
    "compiled_blocks": Variant(
        before_the_loop("""
for stage in 1, 2, 3, 4:
    for block in model.backbone.body[f"layer{stage}"][1:]:
        block.compile(dynamic=False)""")
    ),
    "launch_bound backbone": Variant(
        before_the_loop("""
padded, _ = model.transform(BATCH * [torch.rand(3, 480, 640, device=clock.DEVICE)])
if clock.DEVICE == "cuda":
    torch.cuda.make_graphed_callables(model.backbone, (padded.tensors,))"""),
        says="FasterRCNN/backbone",
    ),
    "batch_size": Variant({"BATCH, CLASSES = 2": "BATCH, CLASSES = 4"}, says="batch_size by 2", work=2),
    "batch_size 4": Variant({"BATCH, CLASSES = 2": "BATCH, CLASSES = 8"}, says="batch_size by 4", work=4),
}

DIFFUSION = {
    "copies": Variant(
        before_the_loop("""
unet.to(memory_format=torch.channels_last)
unet.conv_in.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last))""")
    ),
    "launch_bound": Variant(before_the_loop(GRAPHED + "unet.forward = graphed(unet.forward)")),
    # Only the blocks at the two finest resolutions, since each shape compiles anew.
    "elementwise_chain": Variant(
        before_the_loop("""
for level in *unet.down_blocks[:2], *unet.up_blocks[-2:]:
    for block in level.resnets:
        block.compile(dynamic=False)""")
    ),
}

HIERARCHICAL_MODEL = {
    "launch_bound": Variant(
        {
            '"lr": 0.01': '"lr": 0.01, "capturable": clock.DEVICE == "cuda"',
            "svi.step(features, group, outcome)": "update()",
        }
        | before_the_loop(f"""{GRAPHED}
pyro.enable_validation(False)
def update():
    loss = svi.step(features, group, outcome)
    # Pyro leaves new tensors of zeros, to which a graph would go on adding after they are freed.
    guide.zero_grad()
    return loss
update = graphed(update, moves_reads_out=True)""")
    ),
    "elementwise_chain": Variant(
        {
            "(weights[..., group, :] * features).sum(-1)": "predict(weights, group, features)",
            "def model(": """@torch.compile(dynamic=False)
def predict(weights, group, features):
    return (weights[..., group, :] * features).sum(-1)
def model(""",
        }
    ),
    "synchronisation": Variant(before_the_loop("pyro.enable_validation(False)"), says="distribution.py"),
    "unfused_optimizer": Variant({'"lr": 0.01': '"lr": 0.01, "fused": True'}),
}

SEGMENTATION = {
    "mixed_precision": Variant(
        before_the_loop("network.forward = torch.autocast(clock.DEVICE, torch.bfloat16)(network.forward)")
    ),
    "pageable_copy": Variant(
        {"num_workers=4": "num_workers=4, pin_memory=True", "max_epochs=1,": "max_epochs=1, non_blocking=True,"}
    ),
    # The trainer reads the loss when it splits the batch's results by sample.
    "synchronisation": Variant({"max_epochs=1,": "max_epochs=1, decollate=False,"}),
    # Only the blocks at the two finest resolutions. The compiler needs plain tensors, without MONAI's metadata.
    "elementwise_chain": Variant(
        before_the_loop("""
network.register_forward_pre_hook(lambda _, args: args[0].as_tensor())
for block in *network.down_layers[0][1:], *network.down_layers[1][1:], *network.up_layers[1], *network.up_layers[2]:
    block.compile(dynamic=False)""")
    ),
    # The trials would otherwise be free to take the memory that the other runs need.
    "cudnn_benchmark": Variant(
        before_the_loop("""
torch.backends.cudnn.benchmark = True
if clock.DEVICE == "cuda":
    torch.cuda.set_per_process_memory_fraction(8e9 / torch.cuda.get_device_properties(0).total_memory)""")
    ),
}

SOFT_ACTOR_CRITIC = {
    # The library's `train` reads four values in each update, so its user has to write the update anew.
    "launch_bound": Variant(
        before_the_loop(f"""{GRAPHED}
import torch
from stable_baselines3.common.utils import polyak_update
torch.distributions.Distribution.set_default_validate_args(False)
for optimizer in agent.ent_coef_optimizer, agent.critic.optimizer, agent.actor.optimizer:
    optimizer.param_groups[0]["capturable"] = clock.DEVICE == "cuda"
def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
def smallest(values):
    return torch.cat(values, dim=1).min(dim=1, keepdim=True).values
@graphed
def update(states, actions, next_states, ends, rewards):
    chosen, log_prob = agent.actor.action_log_prob(states)
    log_prob, temperature = log_prob[:, None], agent.log_ent_coef.detach().exp()
    descend(agent.ent_coef_optimizer, -(agent.log_ent_coef * (log_prob + agent.target_entropy).detach()).mean())
    with torch.no_grad():
        next_chosen, next_log_prob = agent.actor.action_log_prob(next_states)
        future = smallest(agent.critic_target(next_states, next_chosen)) - temperature * next_log_prob[:, None]
        wanted = rewards + (1 - ends) * agent.gamma * future
    errors = [torch.nn.functional.mse_loss(value, wanted) for value in agent.critic(states, actions)]
    descend(agent.critic.optimizer, sum(errors) / 2)
    descend(agent.actor.optimizer, (temperature * log_prob - smallest(agent.critic(states, chosen))).mean())
    polyak_update(agent.critic.parameters(), agent.critic_target.parameters(), agent.tau)
def train(gradient_steps, batch_size):
    for _ in range(gradient_steps):
        update(*agent.replay_buffer.sample(batch_size)[:5])
agent.train = train""")
    ),
    "batch_size": Variant({"batch_size=256": "batch_size=2048"}, says="8 times as large", work=8),
    "unfused_optimizer": Variant(
        before_the_loop("""
for owner, name in (agent, "ent_coef_optimizer"), (agent.critic, "optimizer"), (agent.actor, "optimizer"):
    unfused = getattr(owner, name)
    setattr(owner, name, type(unfused)(unfused.param_groups[0]["params"], lr=agent.learning_rate, fused=True))""")
    ),
}

LONGER = {"clock.STEPS": "400"}
PLANS = {
    # Four workers have eight batches ready when a turn begins.
    "embeddings": Plan(EMBEDDINGS, turns=6, skip=9, steps=12, edits=LONGER, gigabytes=5),
    "equivariant": Plan(EQUIVARIANT, steps=7, long_turn=50, gigabytes=6),
    "gaussian_process": Plan(GAUSSIAN_PROCESS, gigabytes=4),
    "neural_ode": Plan(NEURAL_ODE, gigabytes=4),
    "speech": Plan(SPEECH, turns=7, steps=4, gigabytes=6),
    "detection": Plan(DETECTION, turns=7, gigabytes=44),
    "diffusion": Plan(DIFFUSION, forks=False, gigabytes=14),
    "hierarchical_model": Plan(HIERARCHICAL_MODEL, turns=7, steps=10, gigabytes=24),
    "segmentation": Plan(SEGMENTATION, steps=4, forks=False, gigabytes=22),
    "soft_actor_critic": Plan(SOFT_ACTOR_CRITIC, turns=9, steps=10, gigabytes=4),
}
