"""`python -m nccl_supervisor`, for machines where supervisord or another program has the command's name."""

from nccl_supervisor.supervisor.cli.main import main

main()
