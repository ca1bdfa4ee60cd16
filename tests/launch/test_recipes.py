"""The launch recipes, run against stand-ins for the programs they call. Nothing here opens a socket."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import kubernetes_validate
import pytest
import yaml

from launch.arguments import build_parser, engine_options
from spectre_jax.transport.access import check_links
from tests.support.engines import eventually

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "launch" / "recipes"
SCRIPTS = ["gpu_machine.sh", "tpu_slice.sh", "slurm.sbatch"]
LARGE, MEDIUM, SMALL = "Qwen/Qwen3-235B-A22B", "Qwen/Qwen3-32B", "Qwen/Qwen3-0.6B"
AWKWARD = """/my  models/it's "$HOME" `id`;*\\n"""

# Each reads the imaginary cluster from the environment, and fails on a call that it doesn't know.
FAKES = {
    "spectre": """
call = {"host": os.environ["FAKE_HOST"], "argv": argv, "network": os.environ.get("NCCL_NET")}
call["secrets"] = {name: value for name, value in os.environ.items() if name.startswith("SPECTRE_")}
with open(os.environ["FAKE_CALLS"], "a") as calls:
    calls.write(json.dumps(call) + "\\n")
while os.path.exists(os.environ["FAKE_KEEP_SERVING"]):
    time.sleep(0.02)
sys.exit(int(os.environ.get("FAKE_STATUS", 0)))
""",
    "curl": "",
    "python3": """
if "import jax" not in argv[1]:
    os.execv(sys.executable, [sys.executable, *argv])
devices = lambda platform: {"tpu": int(os.environ.get("FAKE_DEVICES", 4))}[platform]
sys.modules["jax"] = type("jax", (), dict(device_count=devices, local_device_count=devices))
exec(argv[1])
""",
    "hostname": """
assert argv == ["-I"]
print("172.17.0.1", os.environ.get("FAKE_ADDRESS", os.environ["FAKE_HOST"]), "")
""",
    "gcloud": """
assert argv[:3] == ["compute", "tpus", "tpu-vm"]
source = argv.pop(4) if argv[3] == "scp" else None
hosts, flags = json.loads(os.environ["FAKE_TPUS"])[argv[4].rstrip(":")], dict(flag.split("=", 1) for flag in argv[5:])
assert flags.pop("--zone") == "some-zone"
if argv[3] == "describe":
    assert flags == {"--format": "value(networkEndpoints[].ipAddress)"}
    print(";".join(hosts))
elif source:
    assert flags == {"--worker": "all"} and os.stat(source).st_mode & 0o077 == 0
    for host in hosts:
        subprocess.run(["cp", source, host], check=True)
else:
    assert argv[3] == "ssh" and flags["--worker"] == "all"
    # ssh starts in the home folder, and forwards none of the recipe's variables.
    kept = {name: value for name, value in os.environ.items() if name.startswith(("FAKE_", "PATH"))}
    shells = [
        subprocess.Popen(["bash", "-c", flags["--command"]], cwd=host, env={**kept, "FAKE_HOST": host})
        for host in hosts
    ]
    sys.exit(max([shell.wait() for shell in shells]))
""",
    "kubectl": """
assert argv.pop(0) == "--namespace=ours"
if argv[:3] == ["get", "secret", "spectre-tokens"]:
    print("secret/spectre-tokens" * os.path.exists("secret"), end="")
elif argv == ["create", "secret", "generic", "spectre-tokens", "--from-env-file=/dev/stdin"]:
    open("secret", "x").write(sys.stdin.read())
else:
    assert argv == ["apply", "-f", "-"] and os.path.exists("secret")
    open("applied", "w").write(sys.stdin.read())
""",
    "scontrol": """
assert argv[:2] == ["show", "hostnames"]
print(*next(part["hosts"] for part in json.loads(os.environ["FAKE_JOB"]) if part["list"] == argv[2]), sep="\\n")
""",
    "srun": """
flags = {}
while argv[0].startswith("--"):
    name, _, flags[name] = argv.pop(0).partition("=")
part = json.loads(os.environ["FAKE_JOB"])[int(flags["--het-group"])]
assert int(flags.get("--gpus-per-node", 0)) <= part["gpus"]
step = {**os.environ, "SLURM_GPUS_ON_NODE": str(part["gpus"])}
tasks = [
    subprocess.Popen(argv, env={**step, "FAKE_HOST": host, "SLURM_PROCID": str(rank)})
    for rank, host in enumerate(part["hosts"])
]
sys.exit(max([task.wait() for task in tasks]))
""",
}


def parse(argv):
    args = build_parser().parse_args(argv)
    assert args.command == "serve"
    engine_options(args)  # Refuses flags that contradict each other.
    return args


def link_tokens(args, secrets):
    """Returns what a server with these variables would use. It raises if the server would refuse a link."""
    draft_address = args.draft_port and (args.draft_host or args.host, args.draft_port)
    with mock.patch.dict(os.environ, secrets, clear=True):
        return check_links(engine_options(args), draft_address)


def check_tokens(servers):
    """`servers` has the command line and the variables of each host, and of the drafter."""
    (drafter,) = [link_tokens(args, secrets) for args, secrets in servers if args.draft_port]
    (hosts,) = {link_tokens(args, secrets) for args, secrets in servers if not args.draft_port}
    assert hosts.for_drafters == drafter.for_targets != hosts.for_hosts
    assert all(re.fullmatch("[0-9a-f]{64}", token) for token in (hosts.for_drafters, hosts.for_hosts))
    return {hosts.for_drafters, hosts.for_hosts}


class Cluster:
    """Two TPUs and a Slurm allocation, whose hosts are folders."""

    # Not in sorted order, and one address is the start of another.
    SLICE = ("192.0.2.21", "192.0.2.2", "192.0.2.30", "192.0.2.4")
    DRAFTER = "192.0.2.9"

    def __init__(self, folder):
        self.folder, self.calls, self.keep_serving = folder, folder / "calls", folder / "keep-serving"
        self.listing = folder / "listing"  # every command line, as `ps` would have shown it
        self.calls.touch()
        (folder / "bin").mkdir()
        for name, body in FAKES.items():
            program = folder / "bin" / name
            listing = f"print(*argv, file=open({str(self.listing)!r}, 'a'), flush=True)"
            program.write_text(
                f"#!{sys.executable} -IS\nimport json, os, subprocess, sys, time\nargv = sys.argv[1:]\n{listing}{body}"
            )
            program.chmod(0o755)
        for host in (*self.SLICE, self.DRAFTER):
            (folder / host / "spectre-venv").mkdir(parents=True)
            (folder / host / "spectre-venv" / "bin").symlink_to(folder / "bin")
        self.environment = dict(
            PATH=f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            FAKE_HOST="here",
            FAKE_CALLS=str(self.calls),
            FAKE_KEEP_SERVING=str(self.keep_serving),
            FAKE_TPUS=json.dumps({"large": self.SLICE, "small": [self.DRAFTER], "pending": []}),
            ZONE="some-zone",
            TARGET_TPU="large",
            DRAFTER_TPU="small",
        )
        self.allocate((RECIPES / "slurm.sbatch").read_text())

    def allocate(self, script):
        """Grants what the #SBATCH lines ask for. Like sbatch, it reads none after the first command."""
        header = re.match(r"(#.*\n)*", script)[0]
        self.job = []
        for index, part in enumerate(" ".join(re.findall(r"^#SBATCH (.*)", header, re.M)).split("hetjob")):
            asked = dict(flag.partition("=")[::2] for flag in part.split())
            assert asked["--ntasks-per-node"] == "1"
            nodes = int(asked["--nodes"])
            hosts, listed = [f"rack{index}n{n}" for n in range(nodes)], f"rack{index}n[0-{nodes - 1}]"
            self.job.append(dict(hosts=hosts, list=listed, gpus=int(asked["--gpus-per-node"])))
            self.environment[f"SLURM_JOB_NUM_NODES_HET_GROUP_{index}"] = str(nodes)
            self.environment[f"SLURM_JOB_NODELIST_HET_GROUP_{index}"] = listed
        self.environment["FAKE_JOB"] = json.dumps(self.job)

    def run(self, script, *arguments, **environment):
        command = ["bash", RECIPES / script] if script.endswith(".sbatch") else [RECIPES / script]
        environment = {**self.environment, **environment}
        return subprocess.run(
            [*command, *arguments], cwd=self.folder, env=environment, capture_output=True, text=True, timeout=30
        )

    def start(self, script, *flags, **environment):
        """Returns the parsed command line of the server on each host."""
        result = self.run(script, *(["start"] if script == "tpu_slice.sh" else []), *flags, **environment)
        assert (result.returncode, result.stderr) == (0, "")
        self.output = result.stdout
        detached = len(list(self.folder.glob("*/spectre.pid")))
        eventually(lambda: self.calls.read_text().count("\n") >= detached, 20)
        calls = [json.loads(line) for line in self.calls.read_text().splitlines()]
        servers = {call["host"]: parse(call["argv"]) for call in calls}
        assert len(servers) == len(calls)
        self.started = [(servers[call["host"]], call["secrets"]) for call in calls]
        return servers

    def serving(self):
        pids = [file.read_text().strip() for file in self.folder.glob("*/spectre.pid")]
        listing = subprocess.run(["ps", "-ww", "-o", "args=", "-p", ",".join(pids)], capture_output=True, text=True)
        return listing.stdout.count("spectre serve")


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.keep_serving.unlink(missing_ok=True)


def check_group(servers, devices):
    """`servers` maps each host of a target to its command line. Returns the leader's."""
    assert sorted(args.node_rank for args in servers.values()) == list(range(len(servers)))
    host, leader = next((host, args) for host, args in servers.items() if args.node_rank == 0)
    assert all({**vars(args), "node_rank": 0} == vars(leader) for args in servers.values())
    assert (leader.nnodes, leader.tp_size) == (len(servers), devices)
    address, port = leader.dist_init_addr.rsplit(":", 1)
    assert address == host
    assert leader.port not in (int(port), int(port) + 1)
    return leader


def check_drafter(drafter, host, leader):
    assert leader.drafter == [f"{host}:{drafter.draft_port}"]
    assert (drafter.draft_host or drafter.host) in (host, "0.0.0.0")
    assert drafter.port != drafter.draft_port
    assert drafter.model == SMALL


@pytest.mark.parametrize(("environment", "devices"), [({}, 8), ({"GPUS": "4"}, 4)])
def test_one_machine_starts_a_target_with_its_own_drafter(cluster, environment, devices):
    (args,) = cluster.start("gpu_machine.sh", **environment).values()
    assert (args.model, args.tp_size, args.draft_model, args.host) == (LARGE, devices, SMALL, "127.0.0.1")


@pytest.mark.parametrize("devices", [4, 8])
def test_one_tpu_host_splits_the_target_over_all_its_chips(cluster, devices):
    (args,) = cluster.start("tpu_host.sh", FAKE_DEVICES=str(devices)).values()
    assert (args.model, args.tp_size, args.draft_model, args.host) == (MEDIUM, devices, SMALL, "127.0.0.1")


@pytest.mark.parametrize(
    ("environment", "devices"), [({}, 16), ({"FAKE_DEVICES": "8"}, 32), ({"DEVICES_PER_HOST": "2"}, 8)]
)
@pytest.mark.slow
def test_the_hosts_of_a_slice_form_one_target(cluster, environment, devices):
    servers = cluster.start("tpu_slice.sh", **environment)
    drafter = servers.pop(cluster.DRAFTER)
    leader = check_group(servers, devices)
    check_drafter(drafter, cluster.DRAFTER, leader)
    assert [servers[host].node_rank for host in cluster.SLICE] == [0, 1, 2, 3]
    assert (leader.model, leader.host) == (MEDIUM, "127.0.0.1")


@pytest.mark.slow
def test_a_slice_serves_until_it_is_stopped_and_is_not_started_twice(cluster):
    cluster.keep_serving.touch()
    cluster.start("tpu_slice.sh")
    again = cluster.run("tpu_slice.sh", "start")
    assert again.returncode == 1
    assert "stop it first" in again.stderr
    assert cluster.serving() == 5
    assert cluster.run("tpu_slice.sh", "stop").returncode == 0
    assert cluster.serving() == 0


def test_stopping_a_slice_spares_a_process_that_reuses_an_id(cluster):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        (cluster.folder / cluster.DRAFTER / "spectre.pid").write_text(str(bystander.pid))
        assert cluster.run("tpu_slice.sh", "stop").returncode == 0
    assert bystander.returncode == 0


@pytest.mark.parametrize(
    ("command", "environment", "message"),
    [
        ("start", {"ZONE": ""}, "name the zone"),
        ("start", {"TARGET_TPU": "pending"}, "found no hosts for pending"),
        ("start", {"DRAFTER_TPU": "absent"}, "found no hosts for absent"),
        ("start", {"FAKE_ADDRESS": "192.0.2.99"}, "none of the addresses"),
        ("--model", {}, "usage"),
    ],
)
@pytest.mark.slow
def test_a_slice_that_cannot_start_says_why(cluster, command, environment, message):
    result = cluster.run("tpu_slice.sh", command, **environment)
    assert result.returncode != 0
    assert message in result.stderr
    assert not any((cluster.folder / host / "spectre.pid").exists() for host in cluster.SLICE)


@pytest.mark.slow
def test_a_host_without_the_program_fails_the_start(cluster):
    (cluster.folder / cluster.SLICE[2] / "spectre-venv" / "bin").unlink()
    result = cluster.run("tpu_slice.sh", "start")
    assert result.returncode == 1
    assert "not installed" in result.stderr


@pytest.mark.parametrize(("asked", "devices"), [({}, 16), ({"--nodes=2": "--nodes=8", "node=8": "node=4"}, 32)])
def test_the_nodes_of_a_slurm_job_form_one_target(cluster, asked, devices):
    script = (RECIPES / "slurm.sbatch").read_text()
    for old, new in asked.items():
        script = script.replace(old, new)
    cluster.allocate(script)
    servers = cluster.start("slurm.sbatch")
    (host,) = cluster.job[1]["hosts"]
    drafter = servers.pop(host)
    leader = check_group(servers, devices)
    check_drafter(drafter, host, leader)
    assert sorted(servers) == cluster.job[0]["hosts"]
    assert (leader.model, leader.host) == (LARGE, "127.0.0.1")


@pytest.mark.parametrize(("environment", "network"), [({}, "IB"), ({"NCCL_NET": "Socket"}, "Socket")])
def test_the_nodes_of_a_slurm_job_insist_on_rdma_unless_told_otherwise(cluster, environment, network):
    cluster.start("slurm.sbatch", **environment)
    calls = map(json.loads, cluster.calls.read_text().splitlines())
    assert [call["network"] for call in calls if call["host"] in cluster.job[0]["hosts"]] == [network] * 2


@pytest.mark.parametrize("script", ["tpu_slice.sh", "slurm.sbatch"])
@pytest.mark.slow
def test_each_start_makes_new_tokens_and_shows_no_secret(cluster, script):
    secrets = set()
    for keys in ({}, {"SPECTRE_API_KEY": f"key{AWKWARD}", "SPECTRE_ADMIN_API_KEY": "the-admins"}):
        cluster.calls.write_text("")
        cluster.start(script, **keys)
        secrets |= check_tokens(cluster.started) | set(keys.values())
        assert all(keys.items() <= variables.items() for _, variables in cluster.started)
        assert [args.host != "127.0.0.1" for args, _ in cluster.started if args.draft_port] == [bool(keys)]
        left = [file.read_text() for file in cluster.folder.glob("*/spectre.*")]
        shown = "".join([cluster.listing.read_text(), cluster.output, *left])
        assert [secret for secret in secrets if secret in shown] == []
        eventually(lambda: not cluster.serving(), 20)
    assert len(secrets) == 6


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_router_beyond_loopback_lets_nobody_add_a_worker(cluster, host):
    (cluster.folder / "sglang_router").mkdir()
    (cluster.folder / "sglang_router/__init__.py").touch()
    (cluster.folder / "sglang_router/launch_router.py").write_text("import sys\ndef main(): print(*sys.argv)")
    result = cluster.run("replicas.sh", ROUTER_HOST=host, PYTHONPATH=str(cluster.folder))
    assert f"--host {host} " in result.stdout
    assert bool(re.search(r"--control-plane-api-keys \S+:admin:[0-9a-f]{64}$", result.stdout)) == (host == "0.0.0.0")


@pytest.mark.parametrize("script", ["gpu_machine.sh", "slurm.sbatch"])
def test_a_failed_target_fails_its_recipe(cluster, script):
    assert cluster.run(script, FAKE_STATUS="7").returncode == 7


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.slow
def test_models_arrive_unchanged_and_extra_flags_reach_only_the_target(cluster, script):
    flags = ["--port", "8000", "--tp", "32", "--host", AWKWARD]
    servers = cluster.start(script, *flags, MODEL=f"{AWKWARD}large", DRAFT_MODEL=f"{AWKWARD}small").values()
    targets, drafters = [args for args in servers if not args.draft_port], [args for args in servers if args.draft_port]
    assert {(args.model, args.port, args.tp_size, args.host) for args in targets} == {
        (f"{AWKWARD}large", 8000, 32, AWKWARD)
    }
    assert ([args.model for args in drafters] or [targets[0].draft_model]) == [f"{AWKWARD}small"]
    assert all((args.port, args.tp_size) == (30001, None) for args in drafters)


OBJECTS = list(yaml.safe_load_all((RECIPES / "kubernetes.yaml").read_text()))
DOCKERFILE = [
    line.split(" ", 1)
    for line in (RECIPES / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    if line and not line.startswith("#")
]


def objects(kind):
    return {item["metadata"]["name"]: item for item in OBJECTS if item["kind"] == kind}


class Pod:
    """A pod as its controller and the kubelet would make it from a template."""

    def __init__(self, template, **variables):
        self.template, self.labels, self.spec = template, template["metadata"]["labels"], template["spec"]
        (self.container,) = self.spec["containers"]
        settings, keys = self.container["envFrom"]
        assert keys == {"secretRef": {"name": "spectre-keys", "optional": True}}
        variables |= objects("ConfigMap")[settings["configMapRef"]["name"]]["data"]
        self.args = parse([re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], arg) for arg in self.container["args"]])
        self.gpus = self.container["resources"]["limits"]["nvidia.com/gpu"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container.get("ports", [])}


@pytest.fixture(scope="module")
def pods():
    group = objects("LeaderWorkerSet")["spectre-target"]["spec"]["leaderWorkerTemplate"]
    pods = {"drafter": Pod(objects("Deployment")["spectre-drafter"]["spec"]["template"])}
    for index in range(group["size"]):
        pods[f"follower{index}" if index else "leader"] = Pod(
            group["workerTemplate" if index else "leaderTemplate"],
            LWS_LEADER_ADDRESS="leader",
            LWS_GROUP_SIZE=str(group["size"]),
            LWS_WORKER_INDEX=str(index),
        )
    return pods


def behind(service, port, pods):
    """The one pod, and its port, that a Service's port leads to."""
    spec = objects("Service")[service]["spec"]
    (name,) = [name for name, pod in pods.items() if spec["selector"].items() <= pod.labels.items()]
    (target,) = [entry["targetPort"] for entry in spec["ports"] if entry["port"] == port]
    return name, pods[name].ports[target]


def admits(pod, port, labels):
    def selects(holder, labels):
        return holder["podSelector"]["matchLabels"].items() <= labels.items()

    policies = [policy["spec"] for policy in objects("NetworkPolicy").values() if selects(policy["spec"], pod.labels)]
    return not policies or any(
        any(selects(peer, labels) for peer in rule["from"]) and {"port": port} in rule.get("ports", [{"port": port}])
        for policy in policies
        for rule in policy["ingress"]
    )


def test_the_pods_of_a_group_form_one_target(pods):
    group = {name: pod for name, pod in pods.items() if name != "drafter"}
    leader = check_group({name: pod.args for name, pod in group.items()}, sum(pod.gpus for pod in group.values()))
    check_drafter(pods["drafter"].args, "spectre-drafter", leader)
    assert leader.model == LARGE


def test_the_pods_get_tokens_that_are_made_once_and_never_shown(cluster, pods):
    runs = [cluster.run("kubernetes.sh", "registry/image:1", "--namespace=ours") for _ in range(2)]
    assert [(run.returncode, run.stdout, run.stderr) for run in runs] == [(0, "", "")] * 2
    applied = (cluster.folder / "applied").read_text()
    assert set(re.findall(r"image: (\S+)", applied)) == {"registry/image:1"}
    secret = {"spectre-tokens": dict(line.split("=") for line in (cluster.folder / "secret").read_text().split())}

    def variables(pod):
        keys = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in pod.container["env"] if "valueFrom" in each}
        return {name: secret[key["name"]][key["key"]] for name, key in keys.items()}

    tokens = check_tokens([(pod.args, variables(pod)) for pod in pods.values()])
    assert [token for token in tokens if token in applied + cluster.listing.read_text()] == []


def test_the_pods_of_a_group_ask_for_rdma_and_the_image_can_use_it(pods):
    for container in (pod.container for name, pod in pods.items() if name != "drafter"):
        assert any(resource.startswith("rdma/") for resource in container["resources"]["limits"])
        assert {"name": "NCCL_NET", "value": "IB"} in container["env"]
    assert any("libibverbs1 ibverbs-providers" in rest for word, rest in DOCKERFILE if word == "RUN")


def test_a_group_starts_and_restarts_together():
    spec = objects("LeaderWorkerSet")["spectre-target"]["spec"]
    assert spec.keys() == {"replicas", "startupPolicy", "leaderWorkerTemplate"}
    assert spec["leaderWorkerTemplate"].keys() == {"size", "restartPolicy", "leaderTemplate", "workerTemplate"}
    assert spec["startupPolicy"] == "LeaderCreated"
    assert spec["leaderWorkerTemplate"]["restartPolicy"] == "RecreateGroupOnPodRestart"


def test_services_lead_to_the_ports_that_the_flags_open(pods):
    service, port = pods["leader"].args.drafter[0].split(":")
    assert behind(service, int(port), pods) == ("drafter", pods["drafter"].args.draft_port)
    assert behind("spectre-drafter", 30001, pods) == ("drafter", pods["drafter"].args.port)
    assert behind("spectre", 30000, pods) == ("leader", pods["leader"].args.port)
    assert not objects("Service").keys() & objects("LeaderWorkerSet").keys()  # The controller makes that one.


@pytest.mark.parametrize("name", ["leader", "drafter"])
def test_probes_ask_the_http_port_and_leave_time_to_load(pods, name):
    pod = pods[name]
    assert pod.args.host == "0.0.0.0"
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        request = pod.container[probe]["httpGet"]
        assert (request["path"], pod.ports[request["port"]]) == ("/health", pod.args.port)
    startup = pod.container["startupProbe"]
    assert startup.get("periodSeconds", 10) * startup["failureThreshold"] >= 30 * 60


def test_followers_have_no_probe_and_every_pod_outlasts_a_drain(pods):
    assert not [key for key in pods["follower1"].container if key.endswith("Probe")]
    assert all(pod.spec["terminationGracePeriodSeconds"] > 40 for pod in pods.values())


def test_each_port_admits_only_the_pods_that_need_it(pods):
    leader, follower, drafter = pods["leader"], pods["follower1"], pods["drafter"]
    callers = {name: pod.labels for name, pod in pods.items()} | {"client": {"spectre-client": "true"}, "stranger": {}}
    group = pods.keys() - {"drafter"}
    coordinator = int(leader.args.dist_init_addr.split(":")[1])
    for pod, port, expected in [
        (leader, leader.args.port, group | {"client"}),
        (leader, coordinator, group),
        (leader, coordinator + 1, group),
        (follower, 41234, group),
        (drafter, drafter.args.port, {"client"}),
        (drafter, drafter.args.draft_port, {"leader"}),
    ]:
        assert {name for name, labels in callers.items() if admits(pod, port, labels)} == expected


def test_pods_run_the_image_as_its_user_with_its_caches_on_the_claim(pods):
    image = dict(DOCKERFILE)
    user, group = map(int, image["USER"].split(":"))  # runAsNonRoot can only check a number.
    variables = dict(pair.split("=") for pair in shlex.split(image["ENV"]))
    assert user != 0
    assert json.loads(image["ENTRYPOINT"]) == ["spectre"]  # With no shell between, SIGTERM arrives.
    for pod in pods.values():
        assert pod.spec["securityContext"].items() >= {"runAsNonRoot": True, "fsGroup": group}.items()
        (volume,) = [volume for volume in pod.spec["volumes"] if "persistentVolumeClaim" in volume]
        (mount,) = [mount["mountPath"] for mount in pod.container["volumeMounts"] if mount["name"] == volume["name"]]
        assert volume["persistentVolumeClaim"]["claimName"] in objects("PersistentVolumeClaim")
        assert all(Path(variables[name]).is_relative_to(mount) for name in ("HF_HOME", "XDG_CACHE_HOME"))


def test_the_build_context_holds_what_an_install_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    kept = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert kept == {"pyproject.toml", project["project"]["readme"], *packages}
    assert project["project"]["optional-dependencies"].keys() >= {"cuda", "cuda12", "tpu"}


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_manifest_fits_the_schemas_of_kubernetes(pods, version):
    # LeaderWorkerSet is an add-on, so only its pod templates have a schema here.
    built_in = [item for item in OBJECTS if item["kind"] != "LeaderWorkerSet"]
    templates = [dict(apiVersion="v1", kind="PodTemplate", template=pod.template) for pod in pods.values()]
    for item in built_in + templates:
        assert kubernetes_validate.validate(item, version, strict=True) == version


def test_the_schemas_catch_a_misspelt_field(pods):
    template = {"spec": {"containers": [{**pods["leader"].container, "readynessProbe": {}}]}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(dict(apiVersion="v1", kind="PodTemplate", template=template), "1.30", strict=True)


def shellcheck(*arguments, text=None):
    if not shutil.which("shellcheck"):
        (pytest.fail if "CI" in os.environ else pytest.skip)("shellcheck is not on PATH")
    result = subprocess.run(["shellcheck", *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("script", [*SCRIPTS, "replicas.sh", "kubernetes.sh"])
def test_scripts_pass_shellcheck(script):
    shellcheck(RECIPES / script)


def test_the_commands_of_the_dockerfile_pass_shellcheck():
    shellcheck("--shell=sh", "-", text="\n".join(rest for word, rest in DOCKERFILE if word == "RUN"))
