"""The app as autoscaled Ray Serve replicas: `serve run clearhead_service.ray_serve:build threads=2 max_replicas=4`."""

from typing import Any

from fastapi import FastAPI
from pydantic import Field
from ray import serve

from .settings import Settings


class ClusterSettings(Settings):
    """The settings of each replica, and how many there are."""

    threads: int = Field(2, ge=1)  # also the cores that Ray reserves for the replica
    min_replicas: int = Field(1, ge=0)
    max_replicas: int = Field(4, ge=1)
    target_requests: int = Field(16, ge=1)  # per replica; Ray's default of 2 would add replicas before batches fill


class Clearhead:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Runs in the replica, so that no other process imports torch or holds the weights."""
        from .api.server import create_server_app

        return create_server_app(self.settings)


def build(arguments: dict[str, Any]) -> Any:
    """Ray's application builder. Arguments override CLEARHEAD_ variables, and both are read here, once."""
    if "port" in arguments:
        raise ValueError("Ray's proxy owns the port: set it in Serve's http_options")
    settings = ClusterSettings(**arguments)
    deployment = serve.deployment(
        serve.ingress()(Clearhead),
        ray_actor_options={"num_cpus": settings.threads, "num_gpus": int(settings.device == "cuda")},
        # Ray's default of 5 would starve the batch. Beyond this limit requests wait in Ray, for any replica.
        max_ongoing_requests=4 * settings.target_requests,
        max_queued_requests=settings.max_queue,
        autoscaling_config={
            "min_replicas": settings.min_replicas,
            "max_replicas": settings.max_replicas,
            "target_ongoing_requests": settings.target_requests,
        },
        graceful_shutdown_timeout_s=settings.grace,
    )
    return deployment.bind(settings)
