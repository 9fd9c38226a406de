"""Datasets that fail on demand. Importable by name, so that spawned workers can unpickle them."""


class Numbers:
    """Sample `i` is `i`. It does not check its bounds."""

    def __init__(self, length=10, bad=(), error=ValueError):
        self.length, self.bad, self.error = length, set(bad), error
        self.touched = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.touched.append(index)
        if index in self.bad:
            raise self.error(f"bad sample {index}")
        return index


class Batched(Numbers):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Stream:
    """Its iterator goes on after an error."""

    def __init__(self, length=10, bad=(), error=ValueError):
        self.numbers = Numbers(length, bad, error)

    def __iter__(self):
        return map(self.numbers.__getitem__, range(len(self.numbers)))


class Generated(Stream):
    """Its iterator is finished by an error."""

    def __iter__(self):
        yield from super().__iter__()


class Sized:
    """A stream that knows its length."""

    def __init__(self, stream, length):
        self.stream, self.length = stream, length

    def __iter__(self):
        return iter(self.stream)

    def __len__(self):
        return self.length
