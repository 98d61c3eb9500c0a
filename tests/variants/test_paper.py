import pytest
import torch
from torch.nn import functional

from sumi_refiner import SUMIRefiner
from sumi_refiner.nn.attention import AttentionLayer
from tests.networks import disturbed, host_tensors, random_cloud, small_refiner


def test_attention_takes_queries_from_its_input_and_keys_and_values_from_the_context():
    layer, features, context = (
        disturbed(AttentionLayer(8, 2)),
        random_cloud(5, 0, 1, 8),
        random_cloud(7, 1, 1, 8),
    )
    query, key, value = layer.query(layer.norm(features))[0], layer.key(context)[0], layer.value(context)[0]
    heads = [
        functional.softmax(query[:, c] @ key[:, c].T / 2, 1) @ value[:, c] for c in (slice(4), slice(4, 8))
    ]
    expected = layer.feed_forward(features + layer.output(torch.cat(heads, dim=1)))
    torch.testing.assert_close(layer(features, context), expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(features, context), expected, atol=0.03, rtol=0)


def test_the_blocks_are_wired_as_equations_3_to_5_say():
    refiner, (coarse, keypoint_features, symmetry_features) = (
        disturbed(small_refiner("paper")),
        host_tensors(),
    )
    network, fusion, seen = refiner.denoiser, refiner.denoiser.guided_fusion, {}
    for name, module in {"F_c": network.coarse_encoder, "F_x": network.noisy_norm, "F": fusion}.items():
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    refiner.eval()(coarse, keypoint_features, symmetry_features, num_inference_steps=1)

    def s_of_c(block, queries, context):
        return block.self_attention(block.cross_attention(queries, context))

    assert seen["F_c"].shape == (2, 24, 16)
    assert seen["F_x"].shape == (2, 48, 16)
    fused = s_of_c(network.noisy_fusion, seen["F_c"], seen["F_x"])
    with_keypoints = s_of_c(fusion.keypoint_fusion, fused, fusion.keypoint_projection(keypoint_features))
    with_symmetry = s_of_c(fusion.symmetry_fusion, fused, fusion.symmetry_projection(symmetry_features))
    final = s_of_c(fusion.final_fusion, torch.cat([with_keypoints, with_symmetry], dim=2), None)
    torch.testing.assert_close(seen["F"], fusion.norm(final))


def test_the_head_is_one_linear_layer_on_the_fused_features():
    refiner, (coarse, *features), fused = disturbed(small_refiner("paper")).eval(), host_tensors(), []
    refiner.denoiser.guided_fusion.register_forward_hook(lambda _, __, output: fused.append(output))
    points, state = refiner(coarse, *features, details=True)
    offsets = functional.linear(fused[-1], *refiner.denoiser.head.parameters()).view(2, 48, 3)
    unit = state.layout.frame.scale * refiner.denoiser.RADIUS / 8
    torch.testing.assert_close(points, coarse.repeat_interleave(2, 1) + offsets * unit)


def test_no_timesteps_keeps_every_layer_and_is_one_step_that_never_sees_the_target():
    single, steps = disturbed(small_refiner("paper", num_train_timesteps=0)), []
    small_refiner("paper").load_state_dict(single.state_dict())

    def trained_on(target):
        generator = torch.Generator().manual_seed(0)
        return single.train()(*host_tensors(), target=target, generator=generator, callback=steps.append)

    points = trained_on(random_cloud(99, 3))
    assert len(steps) == 1 and torch.equal(points, trained_on(random_cloud(99, 4)))
    points.square().sum().backward()
    assert all(weight.grad.any() for weight in single.parameters())


def test_a_stored_config_without_as_published_has_the_hidden_layer_and_no_encoder_of_noise(tmp_path):
    lean = disturbed(small_refiner("paper", num_train_timesteps=0, as_published=False)).eval()
    assert not hasattr(lean.denoiser, "noisy_encoder")
    lean.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"as_published": false,', ""))
    assert "as_published" not in config.read_text()
    assert torch.equal(SUMIRefiner.from_pretrained(tmp_path)(*host_tensors()), lean(*host_tensors()))
    with pytest.raises(RuntimeError, match="as_published=False"):
        small_refiner("paper", num_train_timesteps=0).load_state_dict(lean.state_dict())


@pytest.mark.parametrize(("variant", "value"), [("local", True), ("paper", "no")])
def test_as_published_is_checked(variant, value):
    with pytest.raises(ValueError, match="as_published"):
        small_refiner(variant, as_published=value)
