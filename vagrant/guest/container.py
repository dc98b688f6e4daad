"""Run a command as pid 1 of a crun container that is restricted as Docker's are by default.

Its root is the guest's own file tree. Call this in a mount namespace of its own.
"""

import errno
import json
import os
import subprocess
import sys

BUNDLE = "/run/container-bundle"
CAPABILITIES = [
    f"CAP_{name}"
    for name in (
        *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD"),
        *("NET_BIND_SERVICE", "NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
    )
]
REFUSED_CALLS = [
    *("unshare", "setns", "mount", "umount2", "pivot_root", "mount_setattr", "move_mount"),
    *("open_tree", "fsopen", "fsconfig", "fsmount", "fspick", "sethostname", "setdomainname"),
    *("io_uring_setup", "io_uring_enter", "io_uring_register", "bpf", "perf_event_open"),
    *("add_key", "keyctl", "request_key", "userfaultfd", "kcmp", "pidfd_getfd"),
]
# CLONE_NEWNS, and CLONE_NEWCGROUP to CLONE_NEWNET.
NAMESPACE_FLAGS = [1 << 17, *(1 << bit for bit in range(25, 31))]


def refusal(names: list[str], number: int) -> dict[str, object]:
    return {"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": number}


def seccomp() -> dict[str, object]:
    rules = [refusal(REFUSED_CALLS, errno.EPERM), refusal(["clone3"], errno.ENOSYS)]
    for flag in NAMESPACE_FLAGS:
        is_set = {"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": flag, "valueTwo": flag}
        rules.append(refusal(["clone"], errno.EPERM) | {"args": [is_set]})
    return {
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"],
        "syscalls": rules,
    }


def mount(destination: str, kind: str, *options: str) -> dict[str, object]:
    return {"destination": destination, "type": kind, "source": kind, "options": options}


def configuration(command: list[str]) -> dict[str, object]:
    namespaces = ("pid", "mount", "network", "ipc", "uts", "cgroup")
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "root"},
        "process": {
            "args": command,
            "cwd": os.getcwd(),
            "env": [f"{name}={value}" for name, value in os.environ.items()],
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), CAPABILITIES),
        },
        "mounts": [
            mount("/proc", "proc", "nosuid", "noexec", "nodev"),
            mount("/dev", "tmpfs", "nosuid", "mode=755"),
            mount("/dev/pts", "devpts", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
            mount("/dev/shm", "tmpfs", "nosuid", "nodev", "mode=1777", "size=64m"),
            mount("/sys", "sysfs", "nosuid", "noexec", "nodev", "ro"),
            mount("/sys/fs/cgroup", "cgroup", "nosuid", "noexec", "nodev", "ro"),
            mount("/run", "tmpfs", "mode=755"),
        ],
        "linux": {
            "namespaces": [{"type": name} for name in namespaces],
            "cgroupsPath": f"/container-{os.getpid()}",
            "maskedPaths": ["/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"],
            "readonlyPaths": ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys"],
            "seccomp": seccomp(),
        },
    }


def main() -> None:
    root = f"{BUNDLE}/root"
    os.makedirs(BUNDLE, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", BUNDLE], check=True)
    os.mkdir(root)
    subprocess.run(["mount", "--rbind", "/", root], check=True)
    replaced = [f"{root}/{name}" for name in ("proc", "sys", "dev", "run")]
    subprocess.run(["umount", "--lazy", *replaced], check=True)
    with open(f"{BUNDLE}/config.json", "w") as file:
        json.dump(configuration(sys.argv[1:]), file)
    name = f"shape-{os.getpid()}"
    os.execvp("crun", ["crun", "--cgroup-manager=cgroupfs", "run", "--bundle", BUNDLE, name])


if __name__ == "__main__":
    main()
