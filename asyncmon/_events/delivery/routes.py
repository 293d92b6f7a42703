"""Which targets hear an event."""

from asyncmon._events.delivery.target import Target
from asyncmon._events.matching import Topic

Route = tuple[Target, ...]

_MAX_ROUTES = 32_768


class Routes:
    """For one fixed list of targets, a cache of who hears each topic."""

    def __init__(self, targets: Route) -> None:
        self.targets = targets
        self.known: dict[Topic, Route] = {}

    def __getitem__(self, topic: Topic) -> Route:
        if (route := self.known.get(topic)) is not None:
            return route
        names = (topic,) if isinstance(topic, str) else topic
        route = tuple(target for target in self.targets if target.patterns.matches(*names))
        if len(self.known) >= _MAX_ROUTES:
            self.known.clear()
        self.known[topic] = route
        return route
