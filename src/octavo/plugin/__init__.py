"""Octavo's kernels in vLLM's CPU backend. vLLM calls `register` in each of its processes."""

import logging

from octavo.deploy.target import PLUGIN_SWITCH, TESTED, parse_version, plugin_fits, plugin_is_on
from octavo.errors import OctavoError, summary


def register() -> None:
    import vllm
    from vllm.platforms import current_platform

    if not plugin_is_on() or not current_platform.is_cpu():
        return
    # Under vLLM's own logger, so that the line is in its log.
    log = logging.getLogger("vllm.octavo")
    try:
        if not plugin_fits(parse_version(vllm.__version__)):
            raise OctavoError(f"they fit vLLM {TESTED}, and this is {vllm.__version__}")
        from octavo.kernels import cpu
        from octavo.plugin import configs

        kernel = cpu.chosen()
    except (OctavoError, ImportError, AttributeError) as error:
        log.warning("Octavo's kernels are off: %s.", summary(error))
        return
    configs.register()
    log.info("Octavo's %s kernels are on. %s=0 turns them off.", kernel, PLUGIN_SWITCH)
