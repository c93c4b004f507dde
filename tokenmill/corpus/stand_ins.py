"""Files that have the data's name but not the data: pointers, and pages that a download saved in its place."""

import re

from ..errors import Setting, TokenmillError

_MAX_POINTER_BYTES = 2048
POINTER = re.compile(
    rb"(?P<lfs>version https://(?:git-lfs|hawser)\.github\.com/spec/v\d+\s+(?:ext-.*\s+)*oid )"
    rb"|(?P<annex>(?:/|(?:\.\./)*\.git/)annex/objects/\S+\s*\Z)"
    rb"|(?P<dvc>(?:(?:md5|frozen|deps|wdir):[\s\S]*?)?outs:\s+- (?:md5|hash|etag|checksum|path): )"
    rb"|(?P<xet># xet version \d)"
    rb"|(?P<reply>(?:40[0134]: [A-Z][A-Za-z ]+|(?:Entry|Repository|Revision) not found|Invalid username or password\."
    rb"|Access to (?:dataset|model) \S+ is restricted.*)\s*\Z)"
)
_POINTER_MESSAGES = {
    "lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    "annex": "a git-annex pointer, not the data. Run `git annex get`",
    "dvc": "a DVC pointer, not the data. Run `dvc pull`",
    "xet": "a Xet pointer, not the data. Download the file itself",
    "reply": "a server's error message, not the data. Check the address and your access, and download it again",
}
_WEB_PAGE = re.compile(
    rb"\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?<(?:!doctype\s+html|html[\s>]|head>|Error>\s*<Code>)", re.I | re.S
)
_ERROR_PAGE = re.compile(
    rb"<Error>\s*<Code>|<title>[^<]*(?:\b[45]\d\d\b|not found|forbidden|denied|sign in|virus scan|just a moment)", re.I
)


def refuse_pointer(path: str, head: bytes) -> None:
    pointer = POINTER.match(head) if len(head) < _MAX_POINTER_BYTES else None
    if pointer:
        raise TokenmillError(f"{path} is {_POINTER_MESSAGES[str(pointer.lastgroup)]}, or leave it out.")


def refuse_web_page(path: str, head: bytes, *, only_errors: bool = False) -> None:
    """For a file whose name promises something else. With `only_errors`, an ordinary page passes."""
    if _WEB_PAGE.match(head) and (not only_errors or _ERROR_PAGE.search(head)):
        raise TokenmillError(
            f"{path} is a web page, as a failed download leaves in place of the data",
            "Download the file itself again",
            Setting("file_type", "text", "if the page is your text"),
        )
