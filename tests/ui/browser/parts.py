"""Finding things on the page."""


def chart(page, title):
    return page.get_by_role("figure", name=title, exact=True)


def picture(figure):
    return figure.locator("canvas").evaluate("canvas => canvas.toDataURL()")


def cluster_row(page, run):
    return page.get_by_role("region", name="Clusters").get_by_role("row").filter(has_text=run.run_id)


def post(page, path, body):
    return page.request.post(f"/sky/api/{path}", data=body, headers={"X-Sky-Request": "1"})
