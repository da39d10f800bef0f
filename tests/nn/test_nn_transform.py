"""The input transform, in torchvision pipelines and collate functions."""

import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

from hybrid_bootstrap.nn import HybridBootstrapTransform

IMAGES = torch.arange(4, dtype=torch.uint8)[:, None, None, None].repeat(1, 3, 8, 8)
LABELS = torch.arange(4)


def test_whole_pixels_are_swapped_in_a_v2_pipeline():
    torch.manual_seed(0)
    pipeline = v2.Compose([v2.RandomHorizontalFlip(), HybridBootstrapTransform(p=0.5, shift=1)])
    images, labels = pipeline(tv_tensors.Image(IMAGES), LABELS)
    assert isinstance(images, tv_tensors.Image)
    assert labels is LABELS
    assert (images == images[:, :1]).all()
    assert [set(image.flatten().tolist()) for image in images] == [{0, 1}, {1, 2}, {2, 3}, {3, 0}]


def test_only_the_input_of_a_nested_batch_changes():
    batch = {"label": LABELS, "mask": tv_tensors.Mask(IMAGES), "image": IMAGES, "name": "train"}
    result = HybridBootstrapTransform(p=1, shift=1)(batch)
    assert torch.equal(result["image"], IMAGES.roll(-1, 0))
    assert all(result[key] is batch[key] for key in ("label", "mask", "name"))


def test_rows_of_a_table_swap_single_values():
    torch.manual_seed(0)
    rows = HybridBootstrapTransform(p=0.5)(torch.arange(4.0)[:, None].repeat(1, 40))
    assert [len(row.unique()) for row in rows] == [2] * 4


@pytest.mark.parametrize("sample", [IMAGES[0], tv_tensors.Video(IMAGES), "digit.png"], ids=type)
def test_an_unbatched_sample_is_refused(sample):
    with pytest.raises(ValueError, match="after batching"):
        HybridBootstrapTransform()(sample, 3)


def test_forked_workers_draw_different_masks_reproducibly():
    transform = HybridBootstrapTransform(p=0.5)
    transform(IMAGES)  # so that the workers inherit a compiled kernel

    def epoch():
        torch.manual_seed(0)
        loader = DataLoader(
            list(zip(IMAGES, LABELS, strict=True)) * 2,
            batch_size=4,
            num_workers=2,
            multiprocessing_context="fork",
            collate_fn=lambda items: transform(default_collate(items)),
            timeout=60,
        )
        return torch.stack([images for images, _ in loader])

    batches = epoch()
    assert not torch.equal(*batches)
    assert torch.equal(batches, epoch())


def test_two_tables_in_a_dict_are_refused():
    with pytest.raises(ValueError, match=r"any of \['label', 'x'\]"):
        HybridBootstrapTransform()({"label": torch.rand(4, 2), "x": torch.rand(4, 8)})
