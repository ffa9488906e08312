"""Stopping a run part way, and comparing what it wrote."""

from octavo.pipeline.workspace import Workspace


def fail_on_call(patch, owner, name, number, error, counts=lambda *args: True):
    calls, real = [], getattr(owner, name)

    def failing(*args):
        if counts(*args):
            calls.append(args)
            if len(calls) == number:
                raise error
        return real(*args)

    patch.setattr(owner, name, failing)


def fail_on_save(patch, number, error):
    """Just before that file of tensors would get its name."""
    fail_on_call(patch, Workspace, "commit", number, error, lambda work, draft, path: path.suffix == ".safetensors")


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}
