# A cluster on AWS for Ray's cluster launcher. Create the roles in roles.yaml, and then, from the top of the checkout:
#   ray up cluster/launcher.yaml
# Set the region. For data that is not on S3, mount it in initialization_commands.
cluster_name: raydata-feed
auth_mode: token  # `ray up` copies this machine's token to every node
max_workers: 4

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu

docker:
  image: raydata-feed:0.3.0  # each machine builds it, below
  pull_before_run: false
  container_name: ray
  run_options:
    - --ulimit nofile=65536:65536
    - --volume /data:/data:ro
    # On a machine with GPUs, the launcher adds only --runtime=nvidia, which by itself exposes none.
    - --env NVIDIA_VISIBLE_DEVICES=all
    - --env NVIDIA_DRIVER_CAPABILITIES=compute,utility
    # Frees used rows sooner, which makes a fast feed quicker and smaller. See docs/cluster.md.
    - --env RAY_free_objects_period_milliseconds=10
  # The object store lives in /dev/shm.
  head_run_options: [--shm-size=3g]
  worker_run_options: [--shm-size=10g]

# What the image is built from. On a host, the launcher puts it under /tmp/ray_tmp_mount/CLUSTER_NAME.
file_mounts:
  /source/cluster: cluster
  /source/examples: examples
  /source/raydata_feed: raydata_feed
  /source/pyproject.toml: pyproject.toml
  /source/setup.py: setup.py
  /source/README.md: README.md

# These run on each host, outside the container. Mount the shared file system at /data here.
initialization_commands:
  - sudo mkdir -p /data
  - >-
    docker build --tag raydata-feed:0.3.0 --build-arg EXTRAS=images
    --file /tmp/ray_tmp_mount/raydata-feed/source/cluster/Dockerfile /tmp/ray_tmp_mount/raydata-feed/source

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps readers and trainers away; a job's script runs here
    node_config:
      InstanceType: m6i.xlarge
      # Ubuntu 22.04 with Docker and NVIDIA's driver. Left out, it would be Ubuntu 18.04 with CUDA 11.
      ImageId: &machine resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      IamInstanceProfile: {Name: raydata-feed-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  # A feed refuses resources that the present nodes lack, so this group must not start empty.
  readers:
    min_workers: 2
    max_workers: 2
    resources: {CPU: 8, feed_reader: 8}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: *machine
      IamInstanceProfile: {Name: raydata-feed-worker}
      BlockDeviceMappings: *disk
  trainers:
    min_workers: 2
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *machine
      IamInstanceProfile: {Name: raydata-feed-worker}
      BlockDeviceMappings: *disk

# The image has everything. Left out, these lists would default to installing another Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard listens on the head's loopback only. `ray dashboard` forwards it over SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --num-cpus=0 --object-store-memory=2147483648 --metrics-export-port=8080
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=8589934592 --metrics-export-port=8080
