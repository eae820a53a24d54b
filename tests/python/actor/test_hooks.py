"""A higher layer can extend the actor layer, which imports none of them by itself."""

import pytest

from monarch._runtime.hooks import ExtensionPoint


def test_an_extension_is_loaded_on_first_use_and_only_once():
    point, loads = ExtensionPoint(), []

    def load():
        loads.append(None)
        point.register("extension")

    point.load_with(load)
    assert not loads
    assert (point.get(), point.get(), len(loads)) == ("extension", "extension", 1)


def test_a_point_without_an_extension_says_so():
    with pytest.raises(LookupError, match="nothing is registered"):
        ExtensionPoint().get()


@pytest.mark.parametrize("kind", ["", "async "])
def test_an_interceptor_sends_calls_that_a_proc_serves_without_registering(run_script, kind):
    done = run_script(f"""
        from monarch._native import Target
        from monarch._runtime import hooks
        from monarch.actor import Actor, Channel, context, endpoint, send, this_host

        class Handle:
            def __reduce__(self):
                raise hooks.NeedsInterceptor("this is a handle")

        class Resolved:
            def __init__(self, call):
                self.args = [7 if isinstance(each, Handle) else each for each in call.args]
            async def wait_until_ready(self):
                self.args[0] *= 10
            def apply(self, function, *port):
                return function(*port, *self.args)

        class Interceptor:
            def call(self, call, choose):
                target = Target(call.members, call.method)
                return context()._mailbox.call(target, hooks.message_of(Resolved(call)), choose)
            def post(self, call, choose, port):
                target = Target(call.members, call.method, port)
                context()._mailbox.post(target, hooks.message_of(Resolved(call)), choose)
            def spawn(self, call, spawn):
                return spawn(Resolved(call))

        class Adder(Actor):
            def __init__(self, start):
                self.start = start
            @endpoint
            {kind}def add(self, amount):
                return self.start + amount
            @endpoint(explicit_response_port=True)
            {kind}def add_through(self, port, amount):
                port.send(self.start + amount)

        hooks.call_interceptor.register(Interceptor())
        adder = this_host().spawn_procs().spawn("adder", Adder, Handle())
        port, receiver = Channel.open()
        send(adder.add, (Handle(),), {{}}, port)
        sums = receiver.recv(), adder.add.call_one(Handle()), adder.add_through.call_one(Handle())
        print([each.get() for each in sums], adder.add.call_one(1).get())
    """)
    assert done.stdout == f"{[77 if kind else 14] * 3} 8\n", done.stderr


def test_plain_actors_load_no_higher_layer(run_script):
    done = run_script("""
        import sys
        from monarch.actor import Actor, endpoint, this_host

        def loaded():
            higher = "monarch.tensor_engine", "monarch._inspection", "torch"
            return [name for name in higher if name in sys.modules]

        class Reporter(Actor):
            @endpoint
            def report(self):
                return loaded()

        procs = this_host().spawn_procs()
        procs.initialized.get()
        print(procs.spawn("reporter", Reporter).report.call_one().get(), loaded())
    """)
    assert done.stdout == "[] []\n", done.stderr
