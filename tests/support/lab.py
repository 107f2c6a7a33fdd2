"""Machines for the cluster tests: Linux namespaces on a network that has no way out.

Each has its own network, processes, host name, /tmp, /dev/shm and home directory, and runs sshd.
All end with the process that created them. They share this machine's software, read-only,
and a package index from which each installs a venv with the runtime dependencies only.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
from checkout import CHECKOUT, copy_checkout, create_home

HOME, USER = "/mnt", "lab"
VENV = f"{HOME}/.normsweep/venv"
NAMES = ("laptop", "head", "worker1", "worker2")
SWITCH = "10.77.0.1"
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(NAMES, 10)}

_NICENESS = "RAY_worker_niceness=0"  # as in conftest.py
_BOOT = """
set -e
root=$1; hostname "$2"; shift 2
for shared; do  # the checkout, Python and the index, which may lie in /tmp
    mount --bind "$shared" "$shared"; mount -o remount,bind,ro "$shared"
    case $shared in /tmp/*) mkdir -p "$root$shared"; mount --bind "$shared" "$root$shared";; esac
done
for file in passwd hosts resolv.conf; do mount --bind "$root/$file" "/etc/$file"; done
mount -t tmpfs none /dev/shm; mount -t tmpfs none /run; mkdir /run/sshd
mount --bind "$root/home" /mnt; mount --rbind "$root/tmp" /tmp; cd /mnt
echo mounted; read
/usr/sbin/sshd -f /dev/null -h /mnt/.ssh/host -o StrictModes=no -o PidFile=none
echo up; read
"""
# Logs each IPv4 packet that is not for one of the machines, name look-ups included.
_MONITOR = """
import socket, sys
monitor = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x0800))
monitor.bind(("br0", 0x0800))
print("up", flush=True)
with open(sys.argv[1], "w", buffering=1) as log:
    while packet := monitor.recv(200):
        if (target := socket.inet_ntoa(packet[16:20])) not in sys.argv[2:]:
            print(socket.inet_ntoa(packet[12:16]), target, packet[20:], file=log)
"""


def wait_until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


class Namespace:
    def __init__(self, script, *arguments):
        kinds = ["--net", "--pid", "--mount", "--uts", "--ipc", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen(
            ["unshare", *kinds, "bash", "-c", script, "init", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": os.environ["PATH"]},
        )
        assert self._process.stdout.readline(), "these tests need root, for namespaces"
        [self.init] = psutil.Process(self._process.pid).children()

    def resume_script(self):
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        assert self._process.stdout.readline()

    def build_command(self, script):
        path = f"{VENV}/bin:{HOME}/.local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        enter = ["nsenter", "-t", str(self.init.pid), "-n", "-p", "-m", "-u", "-i", "-w"]
        environment = [f"HOME={HOME}", f"PATH={path}", _NICENESS]
        return [*enter, "env", "-i", *environment, "bash", "-c", script]

    def start(self, script):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(self.build_command(script), text=True, **pipes)

    def run(self, script, status=0):
        return wait_for_exit(self.start(script), status)

    def find_processes(self, text):
        """Those in here whose command line has the text."""
        own, matches = Path(f"/proc/{self.init.pid}/ns/pid").readlink(), []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                inside = Path(f"/proc/{process.pid}/ns/pid").readlink() == own
                if inside and text in " ".join(process.cmdline()):
                    matches.append(process)
        return matches

    def kill_processes(self):
        """Like a power failure: the kernel kills everything in it."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.init.kill()
        self._process.communicate()


def wait_for_exit(process, status=0):
    stdout, stderr = process.communicate(timeout=900)
    assert process.returncode == status, f"{stdout[-4000:]}\n{stderr[-4000:]}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


class LabNode(Namespace):
    def __init__(self, lab, name):
        self.lab, self.name, self.address = lab, name, ADDRESSES[name]
        self.root = lab.root / name
        self.home, self.tmp = self.root / "home", self.root / "tmp"
        self._create_files()
        self.boot()

    def boot(self):
        shared = {CHECKOUT, Path(sys.prefix), Path(sys.base_prefix), self.lab.package_index}
        shared = sorted(shared - {Path("/usr")})
        shutil.rmtree(self.tmp, ignore_errors=True)
        self.tmp.mkdir()
        super().__init__(_BOOT, self.root, self.name, *shared)
        # From outside, where this machine's process id is known; only the network is the switch's.
        port = f"to{self.init.pid}"
        create_link = (
            f"ip link add {port} type veth peer name eth0 netns {self.init.pid} && "
            f"ip link set {port} master br0 up"
        )
        enter = ["nsenter", "-t", str(self.lab.switch.init.pid), "-n"]
        subprocess.run([*enter, "sh", "-c", create_link], check=True)
        mac = f"02:00:00:00:00:{self.address[-2:]}"
        self.run(
            f"ip link set lo up && ip link set eth0 address {mac} up && "
            f"ip address add {self.address}/24 dev eth0 && ip route add default via {SWITCH}"
        )
        self.resume_script()

    def install(self, requirement="."):
        """normsweep, for a machine that `ray up` does not set up."""
        shutil.copytree(self.lab.source, self.home / "checkout", dirs_exist_ok=True)
        install = f"checkout/scripts/install.sh {VENV} $(cat checkout/.python-version)"
        self.run(f"{install} --constraint constraints.txt '{requirement}'")

    def _create_files(self):
        create_home(self.home, self.lab.package_index)
        (self.home / ".profile").write_text(f"export PATH=~/.local/bin:$PATH {_NICENESS}\n")
        shutil.copytree(self.lab.root / "ssh", self.home / ".ssh")
        if self.name != "laptop":
            (self.home / ".ssh/lab").unlink()
        users = [f"{user}:*:0:0::{HOME}:/bin/bash\n" for user in (USER, "root")]
        (self.root / "passwd").write_text("".join(users) + "sshd:*:99:99::/run/sshd:/bin/false\n")
        hosts = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
        (self.root / "hosts").write_text("".join(hosts) + "127.0.0.1 localhost\n::1 localhost\n")
        (self.root / "resolv.conf").write_text(f"nameserver {SWITCH}\n")


class Lab:
    def __init__(self, root, package_index):
        self.root, self.package_index, self.nodes = root, package_index, []
        self.source = copy_checkout(root / "source")
        (root / "ssh").mkdir()
        for key in ("lab", "host"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / "ssh" / key]
            subprocess.run(keygen, check=True)
        shutil.copy(root / "ssh/lab.pub", root / "ssh/authorized_keys")
        self.switch = Namespace(
            "set -e; ip link set lo up; ip link add br0 address 02:00:00:00:00:01 type bridge; "
            f"ip address add {SWITCH}/24 dev br0; ip link set br0 up; "
            '"$1" -c "$2" "${@:3}" & read',
            *(sys.executable, _MONITOR, root / "external_packets.log", *ADDRESSES.values()),
        )

    def add_node(self, name):
        self.nodes.append(LabNode(self, name))
        return self.nodes[-1]

    @property
    def external_packets(self):
        """The packets that were meant for anywhere but these machines."""
        return (self.root / "external_packets.log").read_text().splitlines()

    def close(self):
        for namespace in (*self.nodes, self.switch):
            namespace.kill_processes()
