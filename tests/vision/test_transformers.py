"""transformers' own Qwen3-VL, tiny and with random weights, reads what `prune_prompt` gives."""

import numpy as np
import pytest

from trt_graphs.reference._vision_sparse import uniform_picks

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IMAGE, VIDEO, VOCAB, WIDTH = 60, 61, 64, 32
TOKEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
# A tall image and a video of two frames, with text between them. Then a shorter row with a wide image.
ROWS = [[1, 2, *[IMAGE] * 8, 3, 4, *[VIDEO] * 6, 5, 6, *[VIDEO] * 6, 7, 8], [9, *[IMAGE] * 10, 10, 11]]
GRIDS = np.int32([[[1, 8, 4], [2, 4, 6]], [[1, 4, 10], [0, 0, 0]]])


@pytest.fixture(scope="module", autouse=True)
def _one_thread_without_gradients():
    torch.set_num_threads(1)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    text = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": WIDTH, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=vision | {"initializer_range": 0.2}, **TOKEN_IDS
    )
    return transformers.Qwen3VLForConditionalGeneration(config).eval()


def padded(rows, side):
    input_ids = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for ids, row in zip(input_ids, rows, strict=True):
        ids[slice(len(row)) if side == "right" else slice(-len(row), None)] = row
    return {"input_ids": input_ids, "attention_mask": input_ids != 0}


def their_prompt(feeds):
    input_ids = torch.tensor(feeds["input_ids"]).long()
    return {
        "input_ids": input_ids,
        "attention_mask": torch.tensor(feeds["attention_mask"]).long(),
        "mm_token_type_ids": (input_ids == IMAGE) + 2 * (input_ids == VIDEO),
        "image_grid_thw": torch.tensor(GRIDS[:, 0]).long(),
        "video_grid_thw": torch.tensor(GRIDS[:1, 1]).long(),
    }


def both_inputs(model, side):
    """Our feeds, with the features from the model's own encoder, and the model's inputs."""
    feeds = padded(ROWS, side) | {"grids": GRIDS}
    theirs = their_prompt(feeds)
    images, videos = torch.randn(72, 24), torch.randn(48, 24)
    image = model.model.get_image_features(images, theirs["image_grid_thw"], return_dict=True)
    video = model.model.get_video_features(videos, theirs["video_grid_thw"], return_dict=True)

    def in_prompt_order(images, videos):
        return torch.cat([images[0], videos[0], images[1]]).numpy()

    feeds["embedding"] = model.get_input_embeddings().weight.detach().numpy()
    feeds["features"] = in_prompt_order(image.pooler_output, video.pooler_output)
    feeds["deepstack"] = np.stack(list(map(in_prompt_order, image.deepstack_features, video.deepstack_features)))
    return feeds, theirs | {"pixel_values": images, "pixel_values_videos": videos}


def prune(infer, feeds, **params):
    out = infer("prune_prompt", feeds, vocab_size=VOCAB, hidden_size=WIDTH, num_deepstack=2, **TOKEN_IDS, **params)
    assert not out["status"].any()
    return {name: torch.tensor(array) for name, array in out.items()}


def prefill(model, out):
    return model.model.language_model(
        inputs_embeds=out["kept_embeds"],
        attention_mask=out["kept_attention_mask"],
        position_ids=out["kept_position_ids"].long(),
        visual_pos_masks=out["kept_visual_mask"],
        deepstack_visual_embeds=list(out["kept_deepstack"][:, : out["num_visual"]]),
        use_cache=True,
    )


@pytest.mark.parametrize("side", ["right", "left"])
def test_positions_equal_qwen3_vls(model, infer, side):
    feeds = padded(ROWS, side) | {"grids": GRIDS}
    positions, deltas = model.model.get_rope_index(**their_prompt(feeds))
    out = infer("mrope_positions", feeds, **TOKEN_IDS)
    assert (out["position_ids"].tolist(), out["rope_deltas"].tolist()) == (positions.tolist(), deltas.tolist())


@pytest.mark.parametrize("seconds", [0.25, 0.75, 5.0])
def test_scaled_positions_equal_qwen2_5_vls(infer, seconds):
    config = transformers.Qwen2_5_VLConfig(
        text_config={"num_hidden_layers": 0}, vision_config={"depth": 0, "tokens_per_second": 2}
    )
    with torch.device("meta"):
        model = transformers.Qwen2_5_VLModel(config)
    feeds = padded([[1, *[IMAGE] * 8, 2, *[VIDEO] * 12, 3], ROWS[1]], "left") | {"grids": GRIDS}
    positions, deltas = model.get_rope_index(**their_prompt(feeds), second_per_grid_ts=torch.tensor([seconds]))
    feeds["time_scales"] = np.float32([[1, 2 * seconds], [1, 0]])
    out = infer("mrope_positions", feeds, time_scales=True, **TOKEN_IDS)
    assert (out["position_ids"].tolist(), out["rope_deltas"].tolist()) == (positions.tolist(), deltas.tolist())


@pytest.mark.parametrize(("side", "axes"), [("right", 4), ("left", 3)])
def test_keeping_everything_gives_the_models_own_logits(model, infer, side, axes):
    feeds, theirs = both_inputs(model, side)
    out = prune(infer, feeds, keep_ratio=1, padding_side=side, num_axes=axes)
    logits, live = model.lm_head(prefill(model, out).last_hidden_state), out["kept_attention_mask"]
    torch.testing.assert_close(logits[live], model(**theirs).logits[live], rtol=0, atol=1e-5)


def test_cached_decoding_after_pruning_equals_an_uncached_forward_over_the_kept_tokens(model, infer):
    feeds, _ = both_inputs(model, "left")
    out = prune(infer, feeds, keep_ratio=0.3, padding_side="left")
    assert out["lengths"].tolist() == [8 + 6, 3 + 3]
    new = torch.tensor([[20, 21, 22], [23, 24, 25]])

    def decode(deltas):
        cache, mask, logits = prefill(model, out).cache, out["kept_attention_mask"], []
        for j in range(3):
            mask = torch.cat([mask, torch.ones(2, 1, dtype=bool)], 1)
            position = (out["lengths"][:, None] + j + deltas).long().expand(3, 2, 1)
            step = model.model.language_model(new[:, j : j + 1], mask, position, cache, use_cache=True)
            logits.append(model.lm_head(step.last_hidden_state))
        return torch.cat(logits, 1)

    cached, without_deltas = decode(out["rope_deltas"]), decode(0)

    # Of ours, the uncached side reads only `keep`. Its positions are the model's own, for the unpruned, continued text.
    longer = {"input_ids": np.c_[feeds["input_ids"], new], "attention_mask": np.c_[feeds["attention_mask"], new > 0]}
    theirs = their_prompt(longer)
    positions, _ = model.model.get_rope_index(**theirs)
    visual = theirs["mm_token_type_ids"] > 0
    embeds, levels = model.get_input_embeddings()(theirs["input_ids"]), torch.zeros(2, *visual.shape, WIDTH)
    embeds[visual], levels[:, visual] = torch.tensor(feeds["features"]), torch.tensor(feeds["deepstack"])
    for b, keep in enumerate(torch.cat([out["keep"], new > 0], 1)):
        hidden = model.model.language_model(
            inputs_embeds=embeds[b, keep][None],
            position_ids=positions[:, b, keep][:, None],
            visual_pos_masks=visual[b, keep][None],
            deepstack_visual_embeds=list(levels[:, b, keep & visual[b]]),
            use_cache=False,
        ).last_hidden_state
        uncached = model.lm_head(hidden)[0, -3:]
        torch.testing.assert_close(cached[b], uncached, rtol=0, atol=1e-4)
        assert (without_deltas[b] - uncached).abs().max() > 0.01


@pytest.mark.parametrize(("n", "k"), [(48, 23), (1492, 373), (3229, 3228), (70_001, 7001)])
def test_the_reference_picks_as_torch_does(n, k):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("without a fused multiply-add, torch rounds differently")
    assert uniform_picks(n, k, "torch") == torch.linspace(0, n - 1, k).round().long().tolist()
