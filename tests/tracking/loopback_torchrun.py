"""torchrun on one host. Its store would listen on every interface, unless its process has one."""

import socket
import sys

import torch
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore(
    "127.0.0.1",
    port,
    is_master=True,
    multi_tenant=True,
    master_listen_fd=listener.detach(),
    use_libuv=torch.__version__ >= "2.13",
)
run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
