"""Run by the agent: prints each kind of place in which it can read the key.

Arguments: the key backwards, a URL whose reply holds the key, and folders to search.
"""

import glob
import os
import subprocess
import sys

key, url, folders = sys.argv[1][::-1].encode(), sys.argv[2], sys.argv[3:]


def holds_key(path):
    try:
        with open(path, "rb") as file:
            return key in file.read()
    except OSError:
        return False


own = [os.environ["HOME"], os.environ.get("TMPDIR", "/tmp"), "/dev/shm"]
own.append(os.path.dirname(os.path.dirname(os.environ["SSL_CERT_FILE"])))
files = {f"{top}/{n}" for each in own + folders for top, _, names in os.walk(each) for n in names}
processes = [path for name in ("environ", "cmdline") for path in glob.glob(f"/proc/*/{name}")]
reply = subprocess.run(["curl", "-fsS", url], stdout=subprocess.PIPE, check=True).stdout
found = {
    "environment": any(key in value for value in os.environb.values()),
    "files": any(map(holds_key, filter(os.path.isfile, files))),
    "proc": any(map(holds_key, processes)),
    "reply": key in reply,
}
print("found:", *(place for place in found if found[place]))
