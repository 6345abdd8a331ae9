"""Patches to Hugging Face's transformers. None of them imports it, so each waits until the program has."""

from keras_dml.torch_patches.hugging_face import generation, hub_kernels, static_caches, steps


def install() -> None:
    """Patch those of its modules that have been imported. The start-up hook calls this for a later import."""
    for module in (generation, hub_kernels, static_caches, steps):
        module.install()
