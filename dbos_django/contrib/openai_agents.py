"""``StepModel``, which makes each model request of the OpenAI Agents SDK a step."""

from collections.abc import AsyncIterator
from typing import Any, Unpack

from agents import Model, ModelResponse, ModelSettings
from pydantic import TypeAdapter

from ..engine.run import WorkflowRun
from ..engine.scope import current
from ..errors import UsageError
from ..features.steps import StepOptions, step

_RESPONSE = TypeAdapter(ModelResponse)


class StepModel(Model):
    """A wrapper for a model, with the options of ``@dbos.step``. Outside a body it adds nothing."""

    def __init__(self, model: Model, **options: Unpack[StepOptions]) -> None:
        self._model = model
        self._options: StepOptions = {"name": "model.request", **options}

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        if not isinstance(current.get(), WorkflowRun):
            return await self._model.get_response(*args, **kwargs)

        async def request() -> Any:
            response = await self._model.get_response(*args, **kwargs)
            # The SDK sends these items back to the provider, without the fields that were not set.
            return _RESPONSE.dump_python(response, mode="json", by_alias=True, exclude_unset=True)

        return _RESPONSE.validate_python(await step(request, **self._options)())

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if isinstance(current.get(), WorkflowRun):
            raise UsageError("A workflow's body cannot use run_streamed(). Use Runner.run().")
        return self._model.stream_response(*args, **kwargs)

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._model.get_default_model_settings()

    async def close(self) -> None:
        await self._model.close()
