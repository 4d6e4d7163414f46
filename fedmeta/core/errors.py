"""Errors that are the user's to fix. The command prints them without a traceback."""

import errno
import sys


class FedmetaError(ValueError):
    """Base class. The message names the cause and, where there is one, the remedy."""


class ConfigError(FedmetaError):
    """A setting is unknown or impossible."""


class DataError(FedmetaError):
    """A data set is missing or broken."""


class DataUnavailableError(DataError):
    """No copy of a data set was found, and it could not be downloaded."""


class RunError(FedmetaError):
    """A run folder cannot be used as asked, or a run cannot go on."""


class DeviceError(RunError):
    """The machine failed, as by a lack of memory. It is no client's fault, so no round goes on."""


class PluginError(RunError):
    """A user's own code raised an exception, or returned what cannot be used."""


class Refusal(FedmetaError):
    """A client will not do what the server asks. The message is meant for the server to read."""


def machine_fault(error: BaseException | None) -> DeviceError | None:
    """Return the error to end a run with, if the machine caused `error` or what it wraps."""
    if error is None or isinstance(error, DeviceError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DeviceError(
            f"Cannot write {error.filename or 'a file'}: {error.strerror}. Free some space there. "
            "What was written before is whole."
        )
    torch, said = sys.modules.get("torch"), first_line(error)
    if torch and isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
        return DeviceError(
            f"The GPU failed: {said}. Free the device, or hide it with "
            "CUDA_VISIBLE_DEVICES= and use the CPU."
        )
    # PyTorch has no class for a lack of the host's memory. Our own errors are not searched for its
    # words, since they may quote a hostile client.
    is_torchs = isinstance(error, RuntimeError) and "DefaultCPUAllocator: can't" in str(error)
    if isinstance(error, MemoryError) or is_torchs:
        return DeviceError(
            f"Memory ran out{f': {said}' if said else ''}. Use fewer workers=, or start a run "
            "with smaller batches or images."
        )
    return machine_fault(error.__cause__)


def first_line(error: BaseException) -> str:
    """Return a library's message to quote in a sentence. CUDA's go on with advice on debugging."""
    return printable(str(error).partition("\n")[0]).rstrip(".")


def printable(text: object, most: int = 300) -> str:
    """Make another party's text safe to show: one short line, with no control characters."""
    line = "".join(c if c.isprintable() else " " for c in str(text)[: most + 1])
    return line if len(line) <= most else f"{line[:most]}..."
