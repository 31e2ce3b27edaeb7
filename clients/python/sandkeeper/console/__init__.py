"""A web page on a Sandkeeper server, over the SDK.

Pages are drawn here and not in the browser. A module in `views` gathers what one address shows, the template
of the same name draws it, and `static/console.js` asks for the result again every second or so. A page that
is hidden, slow or closed therefore costs nothing, and nothing queues up for it.
"""
