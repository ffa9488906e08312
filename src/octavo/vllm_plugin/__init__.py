"""Octavo's kernels in vLLM's CPU backend. vLLM calls `register` in each of its processes."""

import logging

from octavo.deploy.target import PLUGIN_OLDEST, parse_version, plugin_fits, plugin_is_on
from octavo.errors import OctavoError, summary
from octavo.vllm_plugin import hooks

# A child of vLLM's logger, so that these messages appear in its log.
log = logging.getLogger("vllm.octavo")


def register() -> None:
    import vllm
    from vllm.platforms import current_platform

    if not plugin_is_on() or not current_platform.is_cpu():
        return
    try:
        if not plugin_fits(parse_version(vllm.__version__)):
            raise OctavoError(f"they need vLLM {PLUGIN_OLDEST} or later, and this is {vllm.__version__}")
        if changed := hooks.first_changed():
            raise OctavoError(f"vLLM {vllm.__version__} has changed {changed}, so they need another release")
        from octavo.kernels import dispatch
        from octavo.vllm_plugin import configs

        dispatch.cpu_kernel()
    except (OctavoError, ImportError, AttributeError) as error:
        log.warning("Octavo's kernels are off: %s.", summary(error))
        return
    configs.register()
