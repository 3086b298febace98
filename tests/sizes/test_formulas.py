"""The formulas against real PyTorch: its FLOP counter, its schemas, its results, and what its profiler saves."""

import itertools

import pytest

import kernelmark as km
from kernelmark.formats.chrome.reader import read_trace
from kernelmark.model.fields import op_name
from kernelmark.model.kinds import RangeKind
from kernelmark.sizes import attention
from kernelmark.sizes.call import Call, Operand, operands_in
from kernelmark.sizes.formulas import work_of
from kernelmark.sizes.saved import amounts_in
from tests.support.environment import DATA, need_module, need_torch, public_trace
from tests.support.made import Made, by_label

torch = need_module("torch")
aten = torch.ops.aten


def operand(value):
    if isinstance(value, list | tuple):
        return [operand(each) for each in value]
    if isinstance(value, torch.Tensor):
        return Operand.of(value.shape, value.stride(), str(value.dtype).removeprefix("torch."), value.element_size())
    return value if isinstance(value, int) else None


def work(op, *arguments, results=(), **named):
    """Apply our formula to a call, whose arguments are put in the order of the op's real schema."""
    schema = getattr(op, "default", op)._schema
    rest = [named.pop(each.name, each.default_value) for each in schema.arguments[len(arguments) :]]
    assert not named
    return work_of(Call(op_name(schema.name), operand([*arguments, *rest]), operands_in(operand([results]))))


def counted(op, *arguments):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        results = op(*arguments)
    return counter.get_total_flops(), results


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (aten.mm, [(5, 7), (7, 3)]),
        (aten.addmm, [(3,), (5, 7), (7, 3)]),
        (aten.bmm, [(4, 5, 7), (4, 7, 3)]),
        (aten.baddbmm, [(4, 5, 3), (4, 5, 7), (4, 7, 3)]),
    ],
)
def test_products_agree_with_pytorchs_counter(op, shapes):
    inputs = [meta(*shape) for shape in shapes]
    flops, result = counted(op, *inputs)
    assert work(op, *inputs) == (sum(each.nbytes for each in (*inputs, result)), flops)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("RNN", {}), ("GRU", {"num_layers": 2, "bidirectional": True}), ("LSTM", {"num_layers": 3, "proj_size": 4})],
)
@pytest.mark.parametrize("trains_weights", [True, False])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_cudnns_rnns_do_the_products_of_pytorchs_own(kind, options, trains_weights):
    layer = getattr(torch.nn, kind)(6, 8, **options).requires_grad_(trains_weights)
    values, weights = torch.ones(5, 3, 6, requires_grad=True), list(layer.parameters())
    state = [torch.ones_like(each, requires_grad=True) for each in operands_of(layer(values)[1])]
    forward, (output, _) = counted(layer, values, state if kind == "LSTM" else state[0])
    backward, _ = counted(output.sum().backward)
    sizes = 0, 8, layer.proj_size, layer.num_layers, False, None, True, layer.bidirectional, [], None
    one_pass = values.nbytes + sum(each.nbytes for each in weights) + output.nbytes
    start = values, weights, 4, None, state[0], None
    assert work(aten._cudnn_rnn, *start, *sizes) == (one_pass, forward)
    found = work(aten._cudnn_rnn_backward, *start, output, output, None, None, *sizes, None, [1, 1, 1, trains_weights])
    assert found == ((1 + trains_weights) * one_pass, backward)


def operands_of(state):
    return state if isinstance(state, tuple) else (state,)


def test_narrow_products():
    left, right, scale = meta(32, 64, dtype=torch.float8_e4m3fn), meta(64, 16, dtype=torch.float8_e4m3fn), meta()
    assert work(aten._scaled_mm, left, right, scale, scale) == (32 * 64 + 64 * 16 + 2 * 32 * 16, 2 * 32 * 64 * 16)
    left, right = left.to(torch.int8), right.to(torch.int8)
    assert work(aten._int_mm, left, right) == (32 * 64 + 64 * 16 + 4 * 32 * 16, 2 * 32 * 64 * 16)
    assert work(aten._weight_int8pack_mm, meta(32, 64), right.t(), meta(16)).flops == 2 * 32 * 64 * 16


def test_a_grouped_product_is_the_sum_of_its_experts():
    need_torch("2.8", "_grouped_mm")
    offsets, tokens = meta(3, dtype=torch.int32), (16, 0, 48)
    flops = sum(counted(aten.mm, meta(rows, 32), meta(32, 8))[0] for rows in tokens)
    moved = 2 * (64 * 32 + 3 * 32 * 8 + 64 * 8)
    assert work(aten._grouped_mm, meta(64, 32), meta(3, 32, 8), offsets) == (moved, flops)
    assert work(aten._grouped_mm, meta(32, 64), meta(64, 8), offsets) == (moved, flops), "the weights' gradient"
    one_token = work(aten._grouped_mm, meta(1, 32), meta(3, 32, 8), offsets)
    assert one_token.moved_bytes == 2 * (32 + 32 * 8 + 8)


@pytest.mark.parametrize(
    ("groups", "transposed", "axes"), list(itertools.product([1, 4, 24], [False, True], [1, 2, 3]))
)
def test_a_convolutions_backward_passes_each_do_the_forward_work(groups, transposed, axes):
    image, weight = meta(2, 24, *[11] * axes), meta(24 if transposed else 48, 24 // groups, *[3] * axes)
    settings = [2] * axes, [1] * axes, [2] * axes, transposed, [int(transposed)] * axes, groups
    flops, output = counted(aten.convolution, image, weight, None, *settings)
    moved = image.nbytes + weight.nbytes + output.nbytes
    for results in (), output:
        assert work(aten.convolution, image, weight, None, *settings, results=results) == (moved, flops)
    for wanted in itertools.product([False, True], repeat=2):
        found = work(aten.convolution_backward, output, image, weight, None, *settings, [*wanted, False])
        assert found.flops == sum(wanted) * flops


def test_attention_without_a_mask_agrees_with_pytorchs_counter():
    from torch.utils.flop_counter import sdpa_backward_flop_count, sdpa_flop_count

    query, key, value, output = meta(2, 8, 50, 64), meta(2, 8, 70, 64), meta(2, 8, 70, 32), meta(2, 8, 50, 32)
    shapes = query.shape, key.shape, value.shape
    forward = work(aten._scaled_dot_product_efficient_attention, query, key, value)
    assert forward == (sum(each.nbytes for each in (query, key, value, output)), sdpa_flop_count(*shapes))
    backward = work(aten._scaled_dot_product_efficient_attention_backward, output, query, key, value)
    assert backward.flops == sdpa_backward_flop_count(output.shape, *shapes)


@pytest.mark.parametrize("name", attention.FORMULAS)
def test_each_kind_of_attention_finds_its_arguments_and_counts_shared_heads(name):
    if not hasattr(aten, name):
        pytest.skip(f"This PyTorch has no {name}")
    op, heads_first = getattr(aten, name), "scaled_dot_product" in name or "cudnn" in name
    query, key = (meta(2, heads, 9, 16) if heads_first else meta(2, 9, heads, 16) for heads in (8, 2))
    tensors, products = ([query, query, key, key], 5) if "backward" in name else ([query, key, key], 2)
    names = [each.name for each in op.default._schema.arguments]
    flag = "is_causal" if "is_causal" in names else "custom_mask_type"
    assert [work(op, *tensors, **{flag: causal}).flops for causal in (0, 1)] == [
        products * 2 * 2 * 8 * pairs * 16 for pairs in (81, 45)
    ]
    if offsets := next((each for each in names if each in ("cum_seq_q", "cu_seqlens_q")), None):
        if "scaled_dot_product" in name:
            return
        longest = dict.fromkeys(names[names.index(offsets) + 2 :][:2], 9)
        packed = [meta(18, 8 if each is query else 2, 16) for each in tensors]
        found = work(op, *packed, **{flag: 1, offsets: meta(3, dtype=torch.int32)}, **longest)
        assert found.flops == products * 2 * 2 * 8 * 45 * 16


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (4, 9), (9, 4), (1, 9)])
@pytest.mark.parametrize("before", [None, -1, 0, 3, 20])
def test_a_masks_pairs_are_those_that_it_lets_through(queries, keys, before):
    query, key, everything = meta(1, queries, 1, 1), meta(1, keys, 1, 1), torch.ones(queries, keys)
    mask = everything.tril(keys - queries)
    mask = mask if before in (None, -1) else mask.triu(keys - queries - before)
    found = work(aten._flash_attention_forward, query, key, key, is_causal=True, window_size_left=before)
    assert found.flops == 4 * mask.sum()
    from_the_start = work(aten._efficient_attention_forward, query, key, key, custom_mask_type=1)
    assert from_the_start.flops == 4 * everything.tril().sum()


def test_attention_whose_work_lies_in_a_tensor_has_no_size():
    query, key, offsets = meta(10, 8, 16), meta(500, 8, 16), meta(3, dtype=torch.int32)
    assert work(aten._flash_attention_forward, query, key, key, offsets, offsets, 7, 400, 0.0, False) is None
    whole = meta(2, 5, 8, 16)
    assert work(aten._flash_attention_forward, whole, whole, whole, is_causal=False, seqused_k=offsets) is None


def test_an_optimizer_reads_four_tensors_and_writes_three():
    weights = [meta(100, dtype=torch.float32)] * 20
    assert work(aten._fused_adamw_, weights, weights, weights, weights, [], []).moved_bytes == 7 * 20 * 400
    assert work(aten._foreach_lerp_.Scalar, weights, weights, 0.1).moved_bytes == 3 * 20 * 400
    assert work(aten._foreach_copy_, weights, weights).moved_bytes == 2 * 20 * 400


def test_a_lookup_reads_only_the_rows_that_it_picks():
    assert work(aten.embedding, meta(50_000, 64), meta(10, dtype=torch.int64)).moved_bytes == 2 * 10 * 128 + 80


def test_a_profilers_trace_gives_the_sizes_that_the_live_call_has(tmp_path):
    """The live call has its results and its strides. The trace has neither results nor, mostly, strides."""
    matrix, image, rows = torch.ones(6, 8), torch.ones(2, 4, 9, 9), torch.zeros(5, dtype=torch.int64)
    heads = torch.ones(2, 4, 9, 8)
    settings = [2, 2], [1, 1], [1, 1], False, [0, 0], 4
    calls = [
        (aten.addmm.default, torch.ones(6), matrix, matrix.t()),
        (aten.mv.default, matrix, torch.ones(8)),
        (aten.convolution.default, image, torch.ones(8, 1, 3, 3), None, *settings),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, heads, heads, heads, 0.0, True),
        (aten.add.Tensor, matrix, torch.ones(8).expand(6, 8)),
        (aten.mul.Tensor, torch.ones(6, 1), torch.ones(8, dtype=torch.float64)),
        (aten.gt.Tensor, matrix, matrix),
        (aten.sum.dim_IntList, image, [0, -1]),
        (aten.clone.default, matrix.t()),
        (aten._softmax.default, matrix, 1, False),
        (aten.embedding.default, matrix, rows),
        (aten.index_select.default, matrix, 1, rows),
        (aten.embedding_dense_backward.default, torch.ones(5, 8), rows, 100, -1, False),
        (aten.select_backward.default, matrix, [3, 6, 8], 0, 1),
    ]
    calls = [(*call, {}) for call in calls] + [(aten._to_copy.default, matrix, {"dtype": torch.bfloat16})]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiler:
        results = [op(*arguments, **named) for op, *arguments, named in calls]
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    trace = read_trace(tmp_path / "trace.json")
    ranges, end = trace.ranges, -1
    saved = []
    for row in sorted(range(len(ranges)), key=lambda row: ranges.start[row]):
        if (name := trace.names[ranges.name[row]]).startswith("aten::") and ranges.start[row] >= end:
            end = int(ranges.start[row]) + int(ranges.duration[row])
            saved.append(amounts_in({"op": name, **trace.field_sets[ranges.fields[row]]}))
    for (op, *arguments, named), result, found in zip(calls, results, saved, strict=True):
        # The schema's name for a dtype's number is not at hand here, and the result shows it anyway.
        live = work(op, *arguments, results=result, **dict.fromkeys(named))
        assert (str(op), found) == (str(op), live._asdict())


def test_the_rates_of_a_made_up_trace():
    rows = by_label(km.load(DATA / "verdicts" / "roofline.json.gz").report("op").rows)
    assert rows["aten._scaled_dot_product_flash_attention"].flops_per_s == pytest.approx(300e12, rel=1e-3)
    assert rows["aten._scaled_mm"].flops_per_s == pytest.approx(1200e12, rel=1e-3)
    assert rows["aten.add"].bytes_per_s == pytest.approx(2684e9, rel=1e-3)


def test_each_call_counts_once_whichever_kernels_it_launches():
    made, known = Made(), {"op": "aten.mm", "shapes": [[32, 16], [16, 64]], "dtypes": ["float"] * 2}
    for call, kernels in enumerate([["transpose", "transpose", "gemm"], ["other_gemm"]]):
        made.range("aten::mm", 100 * call, 90, RangeKind.OP)
        for at, kernel in enumerate(kernels):
            launch = 100 * call + 10 * at + 1
            made.eager("fc", 1000 * launch, 500, kernel=kernel, call=(launch, 5), fields=known)
    [row] = made.report().rows
    assert row.flops_per_s * row.sum_ns / 1e9 == pytest.approx(2 * 2 * 32 * 16 * 64)


def test_other_peoples_attention_and_convolutions_have_sizes():
    qwen = by_label(km.load(public_trace("qwen_h100.json.gz")).report("op").rows)
    row = qwen["aten._scaled_dot_product_flash_attention"]
    assert row.flops_per_s * row.sum_ns / 1e9 / row.events == pytest.approx(4 * 16 * 16 * (559 * 560 / 2) * 64)
    row = by_label(km.load(public_trace("jax_mi300_conv.xplane.pb.gz")).report("op").rows)["conv_general_dilated"]
    one_call = 2 * (5120 * 34 * 31 * 53) * (16 * 1 * 2 * 2)
    # Each of the 40 calls has two kernels, and the profile lacks the very first.
    assert row.flops_per_s * row.sum_ns / 1e9 == pytest.approx(39.5 * one_call)


def test_solvers_have_the_leading_terms_of_lapacks_counts():
    triangle, right = meta(2, 300, 300, dtype=torch.float64), meta(2, 300, 50, dtype=torch.float64)
    assert work(aten.linalg_cholesky_ex, triangle).flops == 2 * 300**3 // 3
    assert work(aten.linalg_lu_factor_ex, triangle).flops == 2 * 2 * 300**3 // 3
    solve = work(aten.linalg_solve_triangular, triangle, right, upper=False)
    assert solve == (2 * 8 * (300 * 300 // 2 + 2 * 300 * 50), 2 * 300**2 * 50)


def test_a_put_moves_its_values_and_not_its_whole_target():
    target, rows, values = meta(10**6, 64), meta(100, dtype=torch.int64), meta(100, 64)
    assert work(aten.index_put_, target, [rows], values).moved_bytes == 800 + 2 * 100 * 64 * 2


def test_losses_read_both_tensors_and_their_backward_writes_a_gradient():
    values, total = meta(100, 10), meta()
    assert work(aten.binary_cross_entropy_with_logits, values, values, results=values).moved_bytes == 3 * 2000
    assert work(aten.mse_loss, values, values).moved_bytes == 2 * 2000 + 2
    assert work(aten.mse_loss_backward, total, values, values, 1).moved_bytes == 3 * 2000 + 2


def test_torchvisions_ops_on_boxes():
    def moved(op, *arguments):
        return work_of(Call(f"torchvision.{op}", operand(arguments))).moved_bytes

    assert moved("nms", meta(640, 4), meta(640), 0.5) == 640 * 5 * 2 + 640 * 640 // 8
    features, regions, pooled = meta(2, 8, 50, 50), meta(3, 5), meta(3, 8, 7, 7)
    assert moved("roi_align", features, regions, 0.25, 7, 7, 2, False) == 2 * pooled.nbytes + regions.nbytes
    backward = moved("_roi_align_backward", pooled, regions, 0.25, 7, 7, *features.shape, 2, False)
    assert backward == pooled.nbytes + regions.nbytes + features.nbytes
