"""A Django site that allows one host, with a form, a health path and a queue's handler."""

import json

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.middleware.csrf import get_token
from django.urls import path
from django.views.decorators.csrf import csrf_exempt

settings.configure(
    SECRET_KEY="for checks only",
    ALLOWED_HOSTS=["shop.example"],
    ROOT_URLCONF=__name__,
    MIDDLEWARE=["django.middleware.common.CommonMiddleware", "django.middleware.csrf.CsrfViewMiddleware"],
)


def form(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"token": get_token(request), "note": request.POST.get("note")})


@csrf_exempt
def receipts(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"failed": [], "count": len(json.loads(request.body)["events"])})


urlpatterns = [
    path("healthz", lambda request: HttpResponse("ok")),
    path("form/", form),
    path("internal/receipts", receipts),
]
application = get_wsgi_application()
