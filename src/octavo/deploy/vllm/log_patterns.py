"""The lines that show which engine wrote a log, and how far it got."""

import re

# SGLang may import vLLM and print its lines too, so any of these decides.
SGLANG = re.compile(
    r"sglang[/.](?:srt|launch_server|cli)\b|server_args=(?:ServerArgs\(|\{)|(?:Scheduler|Manager|Controller) hit an exc"
    r"|Received sigquit from|SIGQUIT received\. |Load weight (?:begin|end)\.|The server is fired up"
    r"|--mem-fraction-static|Capture cuda graph (?:begin|failed)|(?:Prefill|Decode) batch[.,] #"
)

LAUNCH = re.compile(
    r"server version \d|non-default args: |Initializing an? (?:V\d )?LLM engine|server_args=(?:ServerArgs\(|\{)"
)
ENGINE_READY = re.compile(r"init engine \(profile|^Supported[ _]tasks: ")
PORT_OPEN = re.compile(r"Application startup complete|Uvicorn running on ")
SERVER_ERROR = re.compile(r'"POST /\S* HTTP/[\d.]+" 500')
STATISTICS = re.compile(r"Avg prompt throughput: |(?:Prefill|Decode) batch[.,] #")
FINISHED = re.compile(r"Processed prompts: 100%|Avg latency: \d|Throughput: [\d.]+ requests/s")
# An engine core also gets SIGTERM when its server crashes, so only its SIGINT shows a request.
STOP_REQUEST = re.compile(
    r"\^C|Shutting down FastAPI HTTP server|API server: shutdown triggered|trigger received signal=SIGINT"
    r"|Gracefully [Ss]topping|SIGTERM received\. signum"
)
_SERVING = re.compile(
    r"The server is fired up and ready|Processed prompts: +\d"
    r'|"POST /\S* HTTP/[\d.]+" [24]|"GET /health HTTP/[\d.]+" 200'
)
PROGRESS = re.compile(
    "|".join(form.pattern for form in (_SERVING, PORT_OPEN, LAUNCH, ENGINE_READY, STATISTICS, FINISHED, STOP_REQUEST))
)
