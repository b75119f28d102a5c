"""The server's settings: each is a flag of `clearhead serve` and a `CLEARHEAD_` variable."""

from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, Field, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from clearhead_model.config import Device, Dtype, Kernels

from .hosts import normalize_allowed_host, normalize_origin

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PORT = 8000
MIB = 1 << 20
DEFAULT_MEMORY = 2304 * MIB  # more if one sequence of the context needs it, and less if the machine lacks it
DEFAULT_MAX_MODEL_LEN = 32768  # a longer context needs --max-context


def split_values(value: str | list[str]) -> list[str]:
    """A variable separates its values by commas."""
    return [member.strip() for member in (value.split(",") if isinstance(value, str) else value)]


def is_same_model(first_name: str, second_name: str) -> bool:
    """A directory may be written with or without a trailing separator."""
    return first_name.rstrip("/\\") == second_name.rstrip("/\\")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CLEARHEAD_", env_ignore_empty=True)

    model: str = DEFAULT_MODEL
    revision: str | None = None
    served_model_name: str | None = None
    host: str = "127.0.0.1"
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    device: Device = "auto"
    dtype: Dtype = "auto"
    kernels: Kernels = "auto"
    threads: int | None = Field(None, ge=1, le=1024)
    speculation: bool = True
    max_context: int | None = Field(None, ge=2)
    memory: ByteSize | None = None
    max_queue: int = Field(1024, ge=1)
    api_key: Annotated[list[str], NoDecode] = Field(default_factory=list, repr=False)
    allowed_host: Annotated[list[str], NoDecode] = Field(default_factory=list)
    cors_origin: Annotated[list[str], NoDecode] = Field(default_factory=list)
    prune: Path | None = None
    grace: int = Field(30, ge=0)

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: object) -> object:
        """A Kubernetes Service named clearhead injects CLEARHEAD_PORT=tcp://..."""
        return DEFAULT_PORT if isinstance(value, str) and value.startswith("tcp://") else value

    @field_validator("memory", mode="before")
    @classmethod
    def _convert_kubernetes_units(cls, value: object) -> object:
        """2Gi is 2GiB."""
        return f"{value}B" if isinstance(value, str) and value.endswith("i") else value

    @field_validator("api_key", mode="before")
    @classmethod
    def _split_keys(cls, value: str | list[str]) -> list[str]:
        keys = split_values(value)
        if not all(keys):
            raise ValueError("a key may not be empty")
        return keys

    @field_validator("allowed_host", mode="before")
    @classmethod
    def _normalize_hosts(cls, value: str | list[str]) -> list[str]:
        return [normalize_allowed_host(host) for member in split_values(value) for host in split_values(member)]

    @field_validator("cors_origin", mode="before")
    @classmethod
    def _normalize_origins(cls, value: str | list[str]) -> list[str]:
        return [normalize_origin(origin) for member in split_values(value) for origin in split_values(member)]

    @field_validator("served_model_name")
    @classmethod
    def _strip_name(cls, value: str | None) -> str | None:
        if value is not None and not value.strip():
            raise ValueError("the name may not be empty")
        return value and value.strip()
