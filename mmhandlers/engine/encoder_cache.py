"""A prompt's input embeddings, with each medium encoded once and then remembered."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch

from mmhandlers.cache import ByteCache
from mmhandlers.engine.generate import shape_of
from mmhandlers.models.decoder import Decoder
from mmhandlers.models.layout import Layout, Medium


class Features:
    def __init__(self, decoder: Decoder, capacity: int, batch_tokens: int) -> None:
        self.decoder = decoder
        self.cache: ByteCache[torch.Tensor] = ByteCache(capacity)
        # A CPU is as fast on one medium as on many, and needs less memory.
        self.batch_tokens = batch_tokens if decoder.embed.weight.is_cuda else 0

    def embeddings(
        self, layouts: Sequence[Layout], known: Sequence[int], is_wanted: Callable[[], bool]
    ) -> torch.Tensor | None:
        """[1 + depth, tokens, width] for what follows each prompt's `known` tokens, laid end to end.

        None when nobody waits for it any more.
        """
        ids = torch.cat([layout.ids[start:] for layout, start in zip(layouts, known, strict=True)])
        needed, offset = [], 0
        for layout, start in zip(layouts, known, strict=True):
            needed += [(medium, start, offset) for medium in layout.media if medium.places[-1] >= start]
            offset += len(layout.ids) - start
        found = self._encode([medium for medium, *_ in needed], is_wanted)
        if found is None:
            return None
        text = self.decoder.embed(ids.to(self.decoder.embed.weight.device))
        result = text.new_zeros(max(map(len, found.values()), default=1), *text.shape)
        result[0] = text
        for medium, start, offset in needed:
            places = medium.places[medium.places >= start] - start + offset
            result[:, places.to(result.device)] = found[medium.digest][:, -len(places) :]
        return result

    def _encode(self, media: list[Medium], is_wanted: Callable[[], bool]) -> dict[bytes, torch.Tensor] | None:
        found = {medium.digest: hit for medium in media if (hit := self.cache.get(medium.digest)) is not None}
        missing = {medium.digest: medium for medium in media if medium.digest not in found}
        for batch in self._batches(list(missing.values())):
            if not is_wanted():
                return None
            inputs = {name: torch.cat([medium.inputs[name] for medium in batch]) for name in batch[0].inputs}
            encoded = self.decoder.features(inputs, [len(medium.places) for medium in batch])
            for medium, features in zip(batch, encoded, strict=True):
                found[medium.digest] = features.clone()  # a view would keep the whole batch alive
                self.cache.put(medium.digest, found[medium.digest], features.nbytes)
        return found

    def _batches(self, media: list[Medium]) -> Iterator[list[Medium]]:
        for _, alike in groupby(media, lambda medium: shape_of(medium.inputs)):
            batch: list[Medium] = []
            for medium in alike:
                if batch and sum(len(each.places) for each in (*batch, medium)) > self.batch_tokens:
                    yield batch
                    batch = []
                batch.append(medium)
            yield batch
